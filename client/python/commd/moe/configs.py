"""What an engine knows of an MoE layer."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class LayerConfig:
    hidden: int
    num_experts: int
    """Redundant ones included."""
    top_k: int
    max_tokens: int
    """The most that one rank has in a call."""
    dtype: Any = "bfloat16"


@dataclass(frozen=True)
class ParallelConfig:
    backend: str | None
    """One of `BACKENDS`. None means all-gather and reduce-scatter, or "local" for one rank."""
    group: Any
    """A PyTorch, Paddle or MPI group. None is this process alone."""
    placement: Literal["linear", "round_robin"] = "linear"
    eager: bool = False
    """No call will be captured, so "deepep_v2" may group its rows and give exact sizes."""
    max_ranks: int | None = None
    """The most that "nixl_ep" can grow to. By default, the group's size."""
    name: str | None = None
    """For "nixl_ep": the buffer's, by which a later rank finds it. The group then sends nothing."""
    weight_bytes: int = 0
    """For "moonep": room on each rank for `expert_weights`, their slots included."""
    token_padding: int = 128
    """For "moonep": each group's rows are a multiple of this."""


@dataclass(frozen=True)
class QuantConfig:
    """How the experts want their input."""

    dtype: Literal["fp8", "mxfp8", "nvfp4"] | None = None
    block_shape: tuple[int, int] | None = None
    per_token: bool = False
    scale: Any = None
    """A float32 tensor: the static scale of per-tensor FP8, or NVFP4's, alike on all ranks."""
    mx_alignment: int = 0
    input_dtype: Any = None
    """float16 or bfloat16 if the experts quantise for themselves."""
