"""FlashInfer's fusion patterns, as calls of an all-reduce buffer."""

import functools
import math
from typing import Any

from commd import _arguments, _frameworks, _native
from commd._arguments import NormQuantisation, Pdl, ScaleLayout
from commd.compat._custom_ops import custom_op
from commd.compat._reducer import PDL, as_rows, buffer_of, keyed_call
from commd.errors import InvalidArgumentError
from commd.stages import ExpertRows, Quantise, Quantised


class AllReduceFusionPattern:
    kAllReduce = 0
    kARResidualRMSNorm = 1
    kARResidualRMSNormFP8Quant = 2
    kARResidualRMSNormFP4Quant = 3
    kARResidualRMSNormOutFP8Quant = 4
    kARResidualRMSNormOutFP4Quant = 5
    kMoEReductionARResidualRMSNorm = 6
    kMoEFinalizeARResidualRMSNorm = 7
    kARResidualRMSNormPerTokenGroupFP8PackedQuant = 8
    kARResidualRMSNormOutPerTokenGroupFP8PackedQuant = 9
    kARResidualRMSNormDynamicFP8Quant = 10
    kARResidualRMSNormOutDynamicFP8Quant = 11
    kMoEFinalizeARResidualRMSNormFP8Quant = 12
    kARResidualRMSNormMXFP8Quant = 13
    kARResidualRMSNormOutMXFP8Quant = 14


class QuantizationSFLayout:
    SWIZZLED_128x4 = 0
    SWIZZLED_8x4 = 1
    LINEAR = 2


# For each pattern with a norm: how it quantises, and whether it writes norm_out.
_NORMS: dict[int, tuple[NormQuantisation | None, bool]] = {
    1: (None, True),
    2: ("fp8_static", False),
    3: ("nvfp4", False),
    4: ("fp8_static", True),
    5: ("nvfp4", True),
    8: ("fp8_group", False),
    9: ("fp8_group", True),
    10: ("fp8_token", False),
    11: ("fp8_token", True),
}
LEFT_PATTERNS = (12, 13, 14)
"""Those that commd has no kernel for."""
_LAYOUTS: dict[int | None, ScaleLayout] = {None: "128x4", 0: "128x4", 1: "8x4", 2: "linear"}

_OUTPUTS = "Tensor(a!)? sum_out, Tensor(b!)? residual_out, Tensor(c!)? norm_out, "
_OUTPUTS += "Tensor(d!)? quant_out, Tensor(e!)? scale_out"
_NORM = "Tensor? residual, Tensor? gamma, float? eps, float? weight_bias"
_SCALE = "Tensor? factor, float? host_factor, int? layout"


def split_factor(scale_factor: Any) -> tuple[Any, float | None]:
    if isinstance(scale_factor, int | float):
        return None, float(scale_factor)
    return scale_factor, None


@custom_op(
    "all_reduce_fusion",
    f"str key, int pattern, Tensor x, SymInt hidden, {_NORM}, {_SCALE}, int? group_size, "
    f"{_OUTPUTS}, bool releases_early",
)
@keyed_call
def fuse(
    key: str,
    pattern: int,
    x: Any,
    hidden: int,
    residual: Any,
    gamma: Any,
    eps: float | None,
    weight_bias: float | None,
    factor: Any,
    host_factor: float | None,
    layout: int | None,
    group_size: int | None,
    sum_out: Any,
    residual_out: Any,
    norm_out: Any,
    quant_out: Any,
    scale_out: Any,
    releases_early: bool,
) -> None:
    """`releases_early` lets the next kernel start before this one has ended."""
    buffer = buffer_of(key)
    pdl: Pdl = releases_early or PDL
    x = as_rows("the input", x, hidden)
    quantise = None
    if pattern == AllReduceFusionPattern.kAllReduce:
        out = as_rows("allreduce_out", _required("allreduce_out", sum_out, pattern), hidden)
    elif pattern in _NORMS:
        name, writes_norm = _NORMS[pattern]
        _required("rms_gamma", gamma, pattern)
        residual = as_rows("residual_in", _required("residual_in", residual, pattern), hidden)
        residual_out = as_rows("residual_out", residual_out, hidden)
        out = None
        if writes_norm:
            out = as_rows("norm_out", _required("norm_out", norm_out, pattern), hidden)
        if name is not None:
            quantise = _quantise(name, x, factor, host_factor, layout, group_size)
            codes = _required("quant_out", quant_out, pattern)
            out = _quantised(quantise, x.shape[0], hidden, codes, scale_out, out)
    elif pattern in LEFT_PATTERNS:
        raise InvalidArgumentError(f"commd has no kernel for pattern {pattern}")
    else:
        raise InvalidArgumentError(f"pattern {pattern!r} is not one that this call takes")
    if pattern == AllReduceFusionPattern.kAllReduce:
        buffer.all_reduce(x, out=out, pdl=pdl)
    else:
        buffer.all_reduce_rmsnorm(
            x,
            residual,
            gamma,
            eps or 0.0,
            weight_bias=weight_bias or 0.0,
            quantise=quantise,
            out=out,
            residual_out=residual_out,
            pdl=pdl,
        )


@custom_op(
    "moe_all_reduce_fusion",
    "str key, Tensor rows, Tensor? row_map, SymInt? experts, Tensor? weights, Tensor? shared, "
    f"float? routed_scale, {_NORM}, {_SCALE}, {_OUTPUTS}",
)
@keyed_call
def fuse_experts(
    key: str,
    rows: Any,
    row_map: Any,
    experts: int | None,
    weights: Any,
    shared: Any,
    routed_scale: float | None,
    residual: Any,
    gamma: Any,
    eps: float | None,
    weight_bias: float | None,
    factor: Any,
    host_factor: float | None,
    layout: int | None,
    sum_out: Any,
    residual_out: Any,
    norm_out: Any,
    quant_out: Any,
    scale_out: Any,
) -> None:
    """Without `row_map`, there are `experts` dense ones."""
    buffer = buffer_of(key)
    pattern = 6 if row_map is None else 7
    hidden = math.prod(_required("rms_gamma", gamma, pattern).shape)
    residual = as_rows("residual_in", _required("residual_in", residual, pattern), hidden)
    tokens = residual.shape[0]
    rows = as_rows("the experts' output", _required("the input", rows, pattern), hidden)
    if row_map is None:
        count = _required("moe_reduction_device_num_experts", experts, pattern)
        rows = _first("the experts' output", rows, [count, tokens, hidden])
        scales = _required("moe_reduction_scale_input", weights, pattern)
        weights = _first("moe_reduction_scale_input", scales, [count, tokens])
    else:
        top_k = row_map.shape[-1] if row_map.ndim > 1 else row_map.shape[0] // max(tokens, 1)
        row_map = _choices("expanded_idx_to_permuted_idx", row_map, tokens, top_k)
        weights = _choices("expert_scale_factor", weights, tokens, top_k)
    scale = 1.0 if routed_scale is None else routed_scale
    x = ExpertRows(rows, row_map, weights, as_rows("the shared input", shared, hidden), scale)
    sum_out = as_rows("moe_allreduce_out", sum_out, hidden)
    if sum_out is not None and (sum_out.shape, sum_out.dtype) != (
        residual.shape,
        residual.dtype,
    ):
        raise InvalidArgumentError("moe_allreduce_out must be like residual_in")
    residual_out = as_rows("residual_out", residual_out, hidden)
    out, quantise = as_rows("norm_out", norm_out, hidden), None
    if quant_out is not None:
        quantise = _quantise("nvfp4", rows, factor, host_factor, layout, None)
        out = _quantised(quantise, tokens, hidden, quant_out, scale_out, out)
    total = None if sum_out is None else buffer.all_reduce_sandwich(x, None, pdl=PDL)[1]
    buffer.all_reduce_rmsnorm(
        x,
        residual,
        gamma,
        eps or 0.0,
        weight_bias=weight_bias or 0.0,
        quantise=quantise,
        out=out,
        residual_out=residual_out,
        pdl=PDL,
    )
    if total is not None:
        sum_out[:] = total  # Last, since it may be one of the inputs.


def _required(name: str, value: Any, pattern: int) -> Any:
    if value is None:
        raise InvalidArgumentError(f"pattern {pattern} needs {name}")
    return value


def _quantise(
    name: NormQuantisation,
    like: Any,
    factor: Any,
    host_factor: float | None,
    layout: int | None,
    group_size: int | None,
) -> Quantise:
    if name == "fp8_token":
        return Quantise(name)
    if name == "fp8_group":
        if group_size is None:
            raise InvalidArgumentError("per-group FP8 needs block_quant_group_size")
        return Quantise(name, group_size=group_size)
    if host_factor is not None:
        factor = like.new_full([1], host_factor, dtype=_frameworks.of("x", like).dtype("float32"))
    if name == "fp8_static":
        if factor is None:
            raise InvalidArgumentError("static FP8 needs scale_factor")
        return Quantise(name, factor)
    if layout not in _LAYOUTS:
        raise InvalidArgumentError(f"layout_code {layout!r} is not 0, 1 or 2")
    return Quantise(name, factor, layout=_LAYOUTS[layout])


def _quantised(
    how: Quantise, tokens: int, hidden: int, codes: Any, scales: Any, normed: Any
) -> Quantised:
    """FlashInfer takes only the addresses, so callers give it any dtype and room to spare."""
    width = hidden // 2 if how.format == "nvfp4" else hidden
    if _is_e5m2(codes.dtype):
        raise InvalidArgumentError("quant_out is float8_e5m2, but the codes are not")
    if codes.element_size() != 1 or tuple(codes.shape) != (tokens, width):
        codes = _first("quant_out", _as_bytes("quant_out", codes), [tokens, width])
    if how.format == "fp8_static":
        return Quantised(codes, None, normed)
    if scales is None:
        raise InvalidArgumentError(f"{how.format} needs scale_out")
    if how.layout is not None:
        size = _native.NarrowFormat(how.format, how.layout, 0).scale_bytes(tokens, hidden)
        if math.prod(scales.shape) * scales.element_size() != size:
            scales = _first("scale_out", _as_bytes("scale_out", scales), [size])
    return Quantised(codes, scales, normed)


@functools.cache
def _is_e5m2(dtype: Any) -> bool:
    return _arguments.dtype_name(dtype) == "float8_e5m2"


def _as_bytes(name: str, tensor: Any) -> Any:
    return as_rows(name, tensor, 1).view(_frameworks.of(name, tensor).dtype("uint8"))


def _choices(name: str, tensor: Any, tokens: int, top_k: int) -> Any:
    """It may have rows to spare, unless it is flat: then nothing shows where a row ends."""
    if tensor is None:
        return None
    if tensor.shape[-1] != (top_k if tensor.ndim > 1 else tokens * top_k):
        raise InvalidArgumentError(
            f"{name} has shape {list(tensor.shape)}, for {tokens} tokens of top {top_k}"
        )
    return _first(name, tensor, [tokens, top_k])


def _first(name: str, tensor: Any, shape: list[int]) -> Any:
    """A view of the tensor's first values."""
    if list(tensor.shape) == shape:
        return tensor
    count, has = math.prod(shape), math.prod(tensor.shape)
    if has < count:
        raise InvalidArgumentError(f"{name} has room for {has} values, but needs {shape}")
    if not tensor.is_contiguous():
        raise InvalidArgumentError(f"{name} must be contiguous")
    return tensor.reshape([has])[:count].reshape(shape)
