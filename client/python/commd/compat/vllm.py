"""In place of the `CustomAllreduce` of vLLM's own communicator."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from commd import _arguments, _frameworks
from commd._groups import members_of
from commd._peers import Peers
from commd.compat._reducer import Reducer, all_reduce, as_rows, is_dense, row_values, workspace_call
from commd.compat._takeover import VLLM, fallback_for
from commd.errors import AbortedError

__all__ = ["CustomAllreduce"]

_MIB = 1 << 20


class CustomAllreduce:
    """Tensors above the sizes given are left to vLLM's next choice, as in its own class."""

    # Some models read these to decide on kernels of their own, which commd cannot vouch for.
    fully_connected = False
    mnnvl_multicast_ptr = mnnvl_lamport_ag_multicast_ptr = 0

    _peers: Peers | None

    def __new__(cls, group: Any, *arguments: Any, **options: Any) -> Any:
        members = members_of(group)
        peers = Peers(members) if members.world_size > 1 else None
        if peers and (original := fallback_for(peers, VLLM, "CustomAllreduce")):
            return _make_original(original, group, arguments, options)
        made = super().__new__(cls)
        made._peers = peers
        return made

    def __init__(
        self,
        group: Any,
        device: Any,
        max_size: int = 8 * _MIB,
        max_all_gather_size: int = 2 * _MIB,
        max_mnnvl_all_gather_size: int | None = None,
        max_reduce_scatter_size: int = 16 * _MIB,
        max_mnnvl_reduce_scatter_size: int = 16 * _MIB,
        max_mnnvl_multimem_reduce_scatter_size: int = 64 * _MIB,
        symm_mem_enabled: bool = False,
        *,
        register_graph_buffers: bool = True,
    ) -> None:
        self.group, self.device, self.max_size = group, device, max_size
        self.max_all_gather_size = max_all_gather_size
        self.max_reduce_scatter_size = max_reduce_scatter_size
        self.rank, self.world_size, _, _ = members_of(group)
        self.disabled = True
        self.commd_key = 0
        if self._peers is None:
            return
        on_gpu = self._peers.client().backend == "cuda"
        torch = _frameworks.named("torch").module
        with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
            self._reducer = Reducer.for_bytes(self._peers, "vLLM's custom all-reduce", max_size)
        self.commd_key, self.disabled = self._reducer.key, False
        self._dtypes = [getattr(torch, name) for name in _arguments.DTYPES]
        self._device_type = "cuda" if on_gpu else "cpu"

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        yield

    def register_graph_buffers(self) -> None:
        """commd reads any tensor where it is."""

    def should_custom_ar(self, inp: Any) -> bool:
        return self._takes(inp, self.max_size - 1) and is_dense(inp)

    @workspace_call
    def all_reduce(self, inp: Any, *, out: Any = None, registered: bool = False) -> Any:
        if self.disabled:
            raise AbortedError("this CustomAllreduce is disabled or closed")
        if out is None:
            out = inp.new_empty_strided(inp.shape, inp.stride())
        all_reduce(self.commd_key, inp, out)
        return out

    @workspace_call
    def custom_all_reduce(self, input: Any) -> Any:
        return self.all_reduce(input) if self.should_custom_ar(input) else None

    def should_custom_all_gather(self, inp: Any) -> bool:
        return self._takes(inp, self.max_all_gather_size) and inp.ndim > 0 and inp.is_contiguous()

    @workspace_call
    def custom_all_gather(self, inp: Any) -> Any:
        if not self.should_custom_all_gather(inp):
            return None
        out = inp.new_empty([inp.shape[0] * self.world_size, *inp.shape[1:]])
        width = row_values(inp.numel())
        self._reducer.buffer.all_gather(as_rows("inp", inp, width), out=as_rows("out", out, width))
        return out

    def should_custom_reduce_scatter(self, inp: Any) -> bool:
        takes = self._takes(inp, self.max_reduce_scatter_size) and inp.is_contiguous()
        return takes and inp.ndim > 0 and inp.shape[0] % self.world_size == 0

    def should_mnnvl_multimem_reduce_scatter(self, inp: Any) -> bool:
        return False

    @workspace_call
    def custom_reduce_scatter(self, inp: Any) -> Any:
        if not self.should_custom_reduce_scatter(inp):
            return None
        out = inp.new_empty([inp.shape[0] // self.world_size, *inp.shape[1:]])
        width = row_values(out.numel())
        self._reducer.buffer.reduce_scatter(
            as_rows("inp", inp, width), out=as_rows("out", out, width)
        )
        return out

    def close(self) -> None:
        if not self.disabled:
            self.disabled = True
            self._reducer.buffer.close()

    def _takes(self, inp: Any, most_bytes: int) -> bool:
        if self.disabled or inp.dtype not in self._dtypes or inp.device.type != self._device_type:
            return False
        return bool(math.prod(inp.shape) * inp.element_size() <= most_bytes)


def _make_original(original: Any, group: Any, arguments: Any, options: Any) -> Any:
    """Its constructor looks its own constants up under the name that is now this module's."""
    for name, value in vars(original).items():
        if name.isupper():
            setattr(CustomAllreduce, name, value)
    return original(group, *arguments, **options)
