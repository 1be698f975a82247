"""vLLM's `CustomAllreduce`, with commd in front. Imported from here, it needs no vLLM."""

import os
from typing import Any

from commd.compat._custom_sums import CustomSums
from commd.compat._fallback import describe_bytes
from commd.compat._reducer import PDL, as_rows, count_bytes, row_values, workspace_call
from commd.compat._settings import MIB
from commd.compat._takeover import extend
from commd.errors import AbortedError

__all__ = ["CustomAllreduce"]


def is_batch_invariant() -> bool:
    return os.environ.get("VLLM_BATCH_INVARIANT", "").strip() not in ("", "0")


class _Extension(CustomSums):
    commd_owner = "vLLM's custom all-reduce"

    @workspace_call
    def all_reduce(self, inp: Any, *, out: Any = None, registered: bool = False) -> Any:
        if self._commd is not None:
            return self._sum(inp, out)
        if self.disabled:
            raise AbortedError("this CustomAllreduce is disabled or closed")
        return super().all_reduce(inp, out=out, registered=registered)

    def should_custom_all_gather(self, inp: Any) -> bool:
        return self._serves_gather(inp) or self._ask_own("should_custom_all_gather", inp)

    @workspace_call
    def custom_all_gather(self, inp: Any) -> Any:
        if self._commd is None or not self._serves_gather(inp):
            return super().custom_all_gather(inp) if self._has_kernel else None
        out = inp.new_empty([inp.shape[0] * self.world_size, *inp.shape[1:]])
        width = row_values(inp.numel())
        rows = as_rows("inp", inp, width)
        self._commd.buffer.all_gather(rows, out=as_rows("out", out, width), pdl=PDL)
        return out

    def should_custom_reduce_scatter(self, inp: Any) -> bool:
        return self._serves_scatter(inp) or self._ask_own("should_custom_reduce_scatter", inp)

    def should_mnnvl_multimem_reduce_scatter(self, inp: Any) -> bool:
        return self._ask_own("should_mnnvl_multimem_reduce_scatter", inp)

    @workspace_call
    def custom_reduce_scatter(self, inp: Any) -> Any:
        if self._commd is None or not self._serves_scatter(inp):
            return super().custom_reduce_scatter(inp) if self._has_kernel else None
        out = inp.new_empty([inp.shape[0] // self.world_size, *inp.shape[1:]])
        width = row_values(out.numel())
        rows = as_rows("inp", inp, width)
        self._commd.buffer.reduce_scatter(rows, out=as_rows("out", out, width), pdl=PDL)
        return out

    def _ask_own(self, question: str, inp: Any) -> bool:
        return self._has_kernel and bool(getattr(super(), question)(inp))

    def _serves_gather(self, inp: Any) -> bool:
        if not (self._can_serve(inp) and inp.ndim > 0 and inp.is_contiguous()):
            return False
        whole_bytes = count_bytes(inp) * self.world_size
        return whole_bytes <= self._added_bytes or self._ask_own("should_custom_all_gather", inp)

    def _serves_scatter(self, inp: Any) -> bool:
        """In batch-invariant mode vLLM's kernel takes none, and what is added is all."""
        if not (self._can_serve(inp) and inp.ndim > 0 and inp.is_contiguous()):
            return False
        if inp.shape[0] % self.world_size:
            return False
        return count_bytes(inp) <= self._added_bytes or (
            self._ask_own("should_custom_reduce_scatter", inp)
            and not self.should_mnnvl_multimem_reduce_scatter(inp)
        )

    def _describe_own(self) -> str:
        sizes = "of any size" if is_batch_invariant() else f"under {describe_bytes(self.max_size)}"
        return f"sums {sizes}, and gathers and scatters, as its kernel would"

    def _stand_in_bytes(self, on_gpu: bool) -> int:
        return self.max_size if isinstance(self, _NoKernel) else super()._stand_in_bytes(on_gpu)

    def _is_batch_invariant(self) -> bool:
        return is_batch_invariant()


class _NoKernel:
    """vLLM's class, as it is where its kernel is off."""

    fully_connected = False
    mnnvl_multicast_ptr = mnnvl_lamport_ag_multicast_ptr = 0

    def __init__(
        self,
        group: Any,
        device: Any,
        max_size: int = 8 * MIB,
        max_all_gather_size: int = 2 * MIB,
        max_mnnvl_all_gather_size: int | None = None,
        max_reduce_scatter_size: int = 16 * MIB,
        max_mnnvl_reduce_scatter_size: int = 16 * MIB,
        max_mnnvl_multimem_reduce_scatter_size: int = 64 * MIB,
        symm_mem_enabled: bool = False,
        *,
        register_graph_buffers: bool = True,
    ) -> None:
        self.group, self.device, self.max_size, self.disabled = group, device, max_size, True


EXTENSIONS = {"CustomAllreduce": _Extension}
CustomAllreduce: Any = extend(_NoKernel, _Extension)
