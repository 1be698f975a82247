"""SGLang's two custom all-reduce classes, with commd in front."""

import sys
from typing import Any

from commd.compat._custom_sums import CustomSums
from commd.compat._fallback import describe_bytes
from commd.compat._reducer import count_bytes


class _First(CustomSums):
    commd_owner = "SGLang's custom all-reduce"

    def _is_batch_invariant(self) -> bool:
        variables = sys.modules["sglang.srt.environ"].envs
        return bool(variables.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get())


class _Second(_First):
    def _replaces(self, inp: Any) -> bool:
        """Its `should_custom_ar` does not tell of the switch, and would compile its kernels."""
        size = count_bytes(inp)
        if size % 16 or self.override_algo is not None:
            return False
        choice = self._pick_config(size, self._can_use_graph())
        return choice is not None and not choice.use_multicast

    def _describe_own(self) -> str:
        if self.config.num_mc_blocks is None:
            return super()._describe_own()
        smallest = describe_bytes(self.config.graph.mc.min_bytes)
        return f"{super()._describe_own()}, but for those that use the switch, from {smallest}"


def overlaps_combine() -> bool:
    """Whether this is SGLang with single-batch overlap, whose combine runs beside its matmul."""
    settings = sys.modules.get("sglang.srt.layers.moe.utils")
    return settings is not None and bool(settings.is_sbo_enabled())


EXTENSIONS = {"CustomAllreduce": _First, "CustomAllReduceV2": _Second}
