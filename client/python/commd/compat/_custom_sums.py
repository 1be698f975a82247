"""What commd puts in front of an engine's own custom all-reduce class."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from commd import _arguments, _frameworks
from commd._groups import members_of
from commd.compat import _settings
from commd.compat._fallback import Offer, describe_bytes
from commd.compat._reducer import Reducer, all_reduce, count_bytes, is_dense, workspace_call

if TYPE_CHECKING:
    EngineClass = Any
else:
    EngineClass = object


class CustomSums(EngineClass):  # type: ignore[misc]
    """commd takes the sums that the engine's kernel would have had, and any that the user adds.

    The engine's object is made as usual, so what models read from it stays true.
    """

    commd_owner: ClassVar[str]
    commd_key: str | None = None
    _commd: Reducer | None = None
    _has_kernel = False  # The engine's own.
    _added_bytes = -1
    disabled: bool
    max_size = 8 * _settings.MIB  # The engine's class sets its own.

    def __init__(self, group: Any, device: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(group, device, *arguments, **options)
        self._has_kernel = has_kernel = not self.disabled
        members = members_of(group)
        if members.world_size == 1:
            return
        torch = _frameworks.named("torch").module
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        on_gpu = device.type == "cuda"
        added = _settings.given_bytes()
        if not has_kernel:
            added = max(added, self._stand_in_bytes(on_gpu))
        if added and self._is_batch_invariant():  # No sum may depend on the size of its batch.
            added = sys.maxsize
        objection = None
        if not has_kernel and not added:
            objection = "the engine turns its kernel off for this group; see COMMD_MAX_MIB"

        def serve(offer: Offer) -> Reducer:
            calls = [self._describe_own()] if has_kernel else []
            if added:
                sizes = "any size" if added == sys.maxsize else f"up to {describe_bytes(added)}"
                calls.append(f"every sum of {sizes}")
            reducer = Reducer.for_bytes(offer, max(added, self.max_size if has_kernel else 0))
            offer.announce(reducer.buffer, "; and ".join(calls))
            return reducer

        with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
            offer = Offer(members, self.commd_owner, lambda: True)
            self._commd = offer.take(serve, objection, on_gpu)
        if self._commd is None:
            return
        self.commd_key, self._added_bytes = self._commd.key, added or -1
        self._dtypes = [getattr(torch, name) for name in _arguments.DTYPES]
        self._device_type = device.type
        if not has_kernel:
            self.group, self.device, self.disabled = group, device, False
            self.rank, self.world_size = members.rank, members.world_size
            self.max_size, self.fully_connected = added, False

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        with super().capture() if self._has_kernel else contextlib.nullcontext():
            yield

    def register_graph_buffers(self) -> None:
        if self._has_kernel:
            super().register_graph_buffers()

    def should_custom_ar(self, inp: Any) -> bool:
        return self._serves_sum(inp) or (self._has_kernel and super().should_custom_ar(inp))

    @workspace_call
    def custom_all_reduce(self, input: Any) -> Any:
        if self._serves_sum(input):
            return self._sum(input, None)
        return super().custom_all_reduce(input) if self._has_kernel else None

    def close(self) -> None:
        if self._commd is not None:
            self._commd.buffer.close()
            self._commd = self.commd_key = None
        if self._has_kernel:
            super().close()
        self.disabled, self._has_kernel = True, False

    def _sum(self, inp: Any, out: Any) -> Any:
        assert self.commd_key is not None
        if out is None:
            out = inp.new_empty_strided(inp.shape, inp.stride())
        all_reduce(self.commd_key, inp, out)
        return out

    def _can_serve(self, inp: Any) -> bool:
        if self._commd is None or self.disabled:
            return False
        return inp.dtype in self._dtypes and inp.device.type == self._device_type

    def _serves_sum(self, inp: Any) -> bool:
        if not self._can_serve(inp) or not is_dense(inp):
            return False
        return count_bytes(inp) <= self._added_bytes or (self._has_kernel and self._replaces(inp))

    # What differs between engines.

    def _replaces(self, inp: Any) -> bool:
        """Whether the engine's kernel would take the sum, and not through the switch."""
        return bool(super().should_custom_ar(inp))

    def _describe_own(self) -> str:
        return f"sums of up to {describe_bytes(self.max_size)}, as its kernel would"

    def _stand_in_bytes(self, on_gpu: bool) -> int:
        """What commd takes if the engine has no kernel. On a GPU the engine had its reasons."""
        return 0 if on_gpu else 8 * _settings.MIB

    def _is_batch_invariant(self) -> bool:
        raise NotImplementedError
