"""The optional stages of a fused all-reduce. Their fields are any framework's tensors."""

from typing import Any, NamedTuple

from commd._arguments import NormQuantisation, ScaleLayout


class ExpertRows(NamedTuple):
    """An MoE layer's output before its finalize, to pass in place of `x`.

    A token's input is the float32 sum, in order, of its rows times their weights; times `scale`;
    plus `shared`. Each of the three is rounded to the dtype.

    `row_map` is [tokens, top_k] int32, and gives each token's rows or -1. Without it, `rows` is
    [experts, tokens, hidden]. `weights` is [tokens, top_k] or [experts, tokens] to match, in
    float32 or the rows' dtype. `shared` is this rank's part of a shared expert's output.
    """

    rows: Any
    row_map: Any = None
    weights: Any = None
    shared: Any = None
    scale: float = 1.0


class Norm(NamedTuple):
    """An RMS norm. `weight` has the input's dtype or float32.

    With None, neither a weight nor the call's `weight_bias` is applied.
    """

    weight: Any = None
    eps: float = 1e-6


class Quantise(NamedTuple):
    """How to narrow the output of the last norm.

    `factor` is one float32 on the device: the scale of "fp8_static", or the optional global scale
    of "nvfp4". `layout` is that of the scales: by default "packed" for "fp8_group", whose groups
    have `group_size` values or else 128, and "128x4" for "nvfp4".
    """

    format: NormQuantisation
    factor: Any = None
    group_size: int | None = None
    layout: ScaleLayout | None = None
    keep_unquantised: bool = False


class Quantised(NamedTuple):
    """A value is its code times its scale. Pass it as `out` to have it filled again."""

    codes: Any
    scales: Any = None
    unquantised: Any = None
