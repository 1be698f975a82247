"""vLLM's default MoE path: an all-gather of the tokens, and a reduce-scatter of the results."""

import contextlib
import importlib
import math
import sys
from typing import Any

from commd import _arguments
from commd._groups import members_of
from commd._native import max_hidden
from commd.compat import _settings
from commd.compat._channel import Channel
from commd.compat._custom_sums import EngineClass
from commd.compat._fallback import Offer, describe_bytes
from commd.compat._reducer import PDL, Reducer, as_rows, row_values, workspace_call
from commd.compat.vllm import is_batch_invariant

_GROUPS = ("dp", "ep", "pcp")
# For the rank that has most. It is what vLLM gives its own gather and scatter kernels at 8 ranks.
_DECODE_BYTES = 2 * _settings.MIB
_MOST_TENSORS = 5
_MOST_TOKENS = 8192


class _Exchange:
    """Every rank decides alike whether a call is its, from sizes that all of them know."""

    def __init__(self, offer: Offer, device: Any, batch_invariant: bool) -> None:
        ranks = offer.peers.world_size
        self._gather_bytes = max(_DECODE_BYTES, _settings.given_bytes() // ranks)
        self._scatter_bytes = sys.maxsize if batch_invariant else self._gather_bytes
        small = f"of up to {describe_bytes(self._gather_bytes)} a rank; larger ones stay NCCL's"
        self.reducer = Reducer.for_bytes(offer, ranks * self._gather_bytes)
        with contextlib.ExitStack() as undo:
            undo.callback(self.reducer.buffer.close)
            self._channel = Channel(offer)
            undo.pop_all()
        scattered = "of any size" if batch_invariant else small
        offer.announce(self.reducer.buffer, f"reduce-scatters {scattered}")
        offer.announce(self._channel.buffer, f"all-gathers {small}")
        torch = self._channel.library.module
        self._dtypes = [getattr(torch, name) for name in _arguments.DTYPES]
        tokens = min(_MOST_TOKENS, self._channel.most_tokens(ranks))
        self._to_all = torch.arange(ranks, dtype=torch.int32, device=device).repeat(tokens, 1)

    def gather(self, tensors: list[Any], sizes: list[int]) -> list[Any] | None:
        """A dispatch to every rank. Unlike a gather it takes them all at once, and keeps every bit
        of ids and codes."""
        widths = [math.prod(tensor.shape[1:]) for tensor in tensors]
        token_bytes = sum(t.element_size() * w for t, w in zip(tensors, widths, strict=True))
        most, total, ranks = max(sizes), sum(sizes), len(sizes)
        tokens = sizes[self._channel.buffer.rank]
        if not (
            0 < most <= len(self._to_all)
            and most * token_bytes <= self._gather_bytes
            and 0 < len(tensors) <= _MOST_TENSORS
            and all(0 < width <= max_hidden for width in widths)
            and all(tensor.shape[0] == tokens for tensor in tensors)
        ):
            return None
        x, *extras = (t.contiguous().view(tokens, w) for t, w in zip(tensors, widths, strict=True))
        got = self._channel.fit(most, total, token_bytes, ranks)._dispatch(
            x, self._to_all[:tokens], None, ("flat", most, 1, total), extras=extras, pdl=PDL
        )
        pairs = zip((got.x, *got.extras), tensors, strict=True)
        return [rows.view(total, *tensor.shape[1:]) for rows, tensor in pairs]

    def scatter(self, x: Any, sizes: list[int], out: Any) -> Any:
        values = math.prod(x.shape[1:])
        small = max(sizes) * values * x.element_size() <= self._scatter_bytes
        if not (small and values and x.dtype in self._dtypes):
            return None
        buffer = self.reducer.buffer
        if out is None:
            out = x.new_empty([sizes[buffer.rank], *x.shape[1:]])
        width = values if values <= max_hidden else row_values(values)
        counts = [size * (values // width) for size in sizes]
        rows = as_rows("input_", x.contiguous(), width)
        buffer.reduce_scatter(rows, counts, out=as_rows("output", out, width), pdl=PDL)
        return out

    def close(self) -> None:
        self._channel.buffer.close()
        self.reducer.buffer.close()


def _find_pcie_objection(offer: Offer, device: Any) -> str | None:
    """vLLM keeps its own peer-access kernels off more than two GPUs that lack NVLink."""
    peers = offer.peers
    if peers.world_size <= 2 or _settings.given_bytes() or peers.too_wide:
        return None
    platform = importlib.import_module("vllm.platforms").current_platform
    gpus = peers.gather(platform.visible_device_id_to_physical_device_id(device.index))
    if len(set(gpus)) == 1 or platform.is_fully_connected(gpus):
        return None
    return "it has more than two GPUs without NVLink; see COMMD_MAX_MIB"


class MoePath(EngineClass):  # type: ignore[misc]
    """In front of vLLM's communicator. Which of its groups vLLM uses for this shows only at the
    first call, so it joins then."""

    commd_key: str | None = None
    _commd: _Exchange | None = None
    _commd_was_offered = False

    @workspace_call
    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        is_list = isinstance(input_, list | tuple)
        tensors = list(input_) if is_list else [input_]
        if dim == 0 and tensors and (exchange := self._commd_exchange()):
            gathered = exchange.gather(tensors, sizes or [len(tensors[0])] * self.world_size)
            if gathered is not None:
                return gathered if is_list else gathered[0]
        return super().all_gatherv(input_, dim, sizes)

    @workspace_call
    def reduce_scatterv(self, input_: Any, dim: int = -1, sizes: list[int] | None = None) -> Any:
        out = self._commd_scatter(input_, None, dim, sizes)
        return super().reduce_scatterv(input_, dim, sizes) if out is None else out

    @workspace_call
    def reduce_scatterv_into_output(
        self, input_: Any, output: Any, dim: int = -1, sizes: list[int] | None = None
    ) -> Any:
        out = self._commd_scatter(input_, output, dim, sizes)
        return (
            super().reduce_scatterv_into_output(input_, output, dim, sizes) if out is None else out
        )

    def destroy(self) -> None:
        if self._commd is not None:
            self._commd.close()
            self._commd = self.commd_key = None
        super().destroy()

    def _commd_scatter(self, x: Any, out: Any, dim: int, sizes: list[int] | None) -> Any:
        exchange = self._commd_exchange() if dim in (0, -x.ndim) else None
        if exchange is None:
            return None
        return exchange.scatter(x, sizes or [len(x) // self.world_size] * self.world_size, out)

    def _commd_exchange(self) -> _Exchange | None:
        if self._commd_was_offered:
            return self._commd
        on_gpu = self.device.type == "cuda"
        if on_gpu and sys.modules["torch"].cuda.is_current_stream_capturing():
            return None
        self._commd_was_offered = True
        if self.world_size > 1 and self.unique_name.partition(":")[0] in _GROUPS:
            offer = Offer(members_of(self.cpu_group), "vLLM's default MoE path", lambda: True)
            objection = _find_pcie_objection(offer, self.device) if on_gpu else None
            self._commd = offer.take(
                lambda offer: _Exchange(offer, self.device, is_batch_invariant()), objection, on_gpu
            )
            self.commd_key = None if self._commd is None else self._commd.reducer.key
        return self._commd
