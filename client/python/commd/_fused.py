"""From the arguments of a fused all-reduce to what the extension reads, and the call's results."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from commd import _arguments, _frameworks, _native
from commd._arguments import choice, real
from commd._frameworks import export, export_optional
from commd._native import max_rank_tokens
from commd.errors import InvalidArgumentError
from commd.stages import ExpertRows, Norm, Quantise, Quantised

Stage = TypeVar("Stage")

_DEFAULT_LAYOUTS = {"fp8_group": "packed", "nvfp4": "128x4"}


class Narrow(NamedTuple):
    to: tuple[int, int, int]
    factor: object
    codes: object
    scales: object


class Call(NamedTuple):
    """As the caller gave it, or once exported, as the extension reads it."""

    x: Any
    residual: Any
    post_norm: Norm | None
    scales: Any
    next_norm: Norm | None
    weight_bias: float
    narrow: Any
    out: Any
    residual_out: Any


def leading_tensor(x: Any) -> Any:
    return x.rows if isinstance(x, ExpertRows) else x


def prepare(
    call: Call, counts: list[int] | None, rank: int, world_size: int
) -> tuple[Call, tuple[Any, Any]]:
    """Makes the outputs that are missing. A gather has `counts`, which may be empty."""
    x = _export_input(call.x)
    like = leading_tensor(call.x)
    library = _frameworks.of("input", like)
    shape = own_shape = _input_shape(call.x)
    if counts is not None:
        shape = gathered_shape(shape, counts, world_size)

    def given_or_new(tensor: Any) -> Any:
        return library.empty(shape, like.dtype, like) if tensor is None else tensor

    narrow = None
    result = normed = call.out
    if call.narrow is not None:
        quantise = _stage("quantise", call.narrow, Quantise)
        to = _narrow_format(quantise)
        result = _new_quantised(to, shape, like) if result is None else result
        result = _stage("out", result, Quantised)
        if quantise.keep_unquantised:
            result = result._replace(unquantised=given_or_new(result.unquantised))
        normed = result.unquantised
        factor = export_optional("factor", quantise.factor)
        outputs = export("codes", result.codes), export_optional("scales", result.scales)
        narrow = Narrow(to, factor, *outputs)
    elif call.next_norm is not None:
        result = normed = given_or_new(result)
    summed = given_or_new(call.residual_out)
    exported = Call(
        x,
        export_optional("residual", call.residual),
        _export_norm("post_norm", call.post_norm),
        _scales(call.scales),
        _export_norm("next_norm", call.next_norm),
        real("weight_bias", call.weight_bias),
        narrow,
        export_optional("out", normed),
        export("residual_out", summed),
    )
    for name, tensor in (("residual", call.residual), ("out", normed), ("residual_out", summed)):
        # libcommd sees only the number of tokens, and not their order.
        if len(shape) > 2 and getattr(tensor, "ndim", 0) > 2 and list(tensor.shape) != shape:
            raise InvalidArgumentError(
                f"{name} has shape {list(tensor.shape)}, but the input has {shape}"
            )
    if isinstance(call.x, ExpertRows) and call.x.row_map is None:
        _check_dense_tokens(own_shape[0], counts[rank] if counts else None, shape[0], summed)
    return exported, (result, summed)


def gathered_shape(shape: Sequence[int], counts: list[int], world_size: int) -> list[int]:
    return [sum(counts) if counts else world_size * math.prod(shape[:-1]), *shape[-1:]]


def scattered_shape(shape: Sequence[int], counts: list[int], rank: int, ranks: int) -> list[int]:
    return [counts[rank] if counts else math.prod(shape[:-1]) // ranks, *shape[-1:]]


def token_counts(counts: object, world_size: int) -> list[int]:
    """Checked here as well, since they size the outputs."""
    if counts is None:
        return []
    numbers = _arguments.integers("counts", counts)
    if len(numbers) != world_size or not all(0 <= number <= max_rank_tokens for number in numbers):
        raise InvalidArgumentError(
            f"counts {numbers} must be {world_size} numbers from 0 to {max_rank_tokens}, "
            "one for each rank"
        )
    return numbers


def _stage(name: str, value: object, kind: type[Stage]) -> Stage:
    if not isinstance(value, kind):
        raise InvalidArgumentError(
            f"{name} has type {type(value).__name__}, not commd.{kind.__name__}"
        )
    return value


def _export_input(x: Any) -> object:
    if not isinstance(x, ExpertRows):
        return export("input", x)
    return ExpertRows(
        export("the tensor of expert rows", x.rows),
        export_optional("row_map", x.row_map),
        export_optional("the tensor of expert weights", x.weights),
        export_optional("shared", x.shared),
        real("the routed scale", x.scale),
    )


def _input_shape(x: Any) -> list[int]:
    shape = list(leading_tensor(x).shape)
    if not shape:
        raise InvalidArgumentError("input is a scalar; it needs at least one dimension")
    if not isinstance(x, ExpertRows):
        return shape
    if x.row_map is not None:
        if len(x.row_map.shape) < 2:
            raise InvalidArgumentError(f"row_map is {list(x.row_map.shape)}, not [tokens, top_k]")
        return [*x.row_map.shape[:-1], shape[-1]]
    if len(shape) != 3:
        raise InvalidArgumentError(
            f"without row_map, the expert rows must be [experts, tokens, hidden], not {shape}"
        )
    return shape[1:]


def _check_dense_tokens(own: int, count: int | None, wanted: int, residual_out: Any) -> None:
    """libcommd sees dense rows in two dimensions, and would cut them into other experts."""
    if count not in (None, own):
        raise InvalidArgumentError(
            f"the expert rows have {own} tokens, but this rank's count is {count}"
        )
    tokens = math.prod(residual_out.shape[:-1])
    if tokens != wanted:
        raise InvalidArgumentError(
            f"residual_out has {tokens} tokens, but the expert rows give {wanted}"
        )


def _export_norm(name: str, norm: Norm | None) -> Norm | None:
    if norm is None:
        return None
    weight, eps = _stage(name, norm, Norm)
    return Norm(export_optional(f"{name}.weight", weight), real(f"{name}.eps", eps))


def _scales(scales: Any) -> tuple[float, float] | None:
    if scales is None:
        return None
    if not isinstance(scales, Sequence) or len(scales) != 2:
        raise InvalidArgumentError(f"scales {scales!r} is not a pair of numbers")
    return real("the input's scale", scales[0]), real("the residual's scale", scales[1])


def _narrow_format(quantise: Quantise) -> tuple[int, int, int]:
    index = choice("format", quantise.format, _arguments.NORM_QUANTISATIONS)
    group_size = 128 if quantise.group_size is None else quantise.group_size
    if quantise.group_size is not None and quantise.format != "fp8_group":
        raise InvalidArgumentError(f"{quantise.format} takes no group_size")
    layout = quantise.layout or _DEFAULT_LAYOUTS.get(quantise.format, "linear")
    return (
        index + 1,
        choice("layout", layout, _arguments.SCALE_LAYOUTS),
        _arguments.integer("group_size", group_size, 32),
    )


def _new_quantised(to: tuple[int, int, int], shape: list[int], like: Any) -> Quantised:
    library = _frameworks.of("input", like)
    name, layout = _arguments.NORM_QUANTISATIONS[to[0] - 1], _arguments.SCALE_LAYOUTS[to[1]]
    *leading, hidden = shape
    tokens = math.prod(leading)
    scale_bytes = _native.scale_bytes(*to, tokens, hidden)

    def empty(sizes: list[int], dtype: str) -> Any:
        return library.empty(sizes, library.dtype(dtype), like)

    if name == "nvfp4":
        codes, groups = empty([*leading, hidden // 2], "uint8"), hidden // 16
    else:
        codes, groups = empty(shape, "float8_e4m3fn"), hidden // max(to[2], 1)
    if name == "fp8_static":
        return Quantised(codes)
    if name == "fp8_token":
        return Quantised(codes, empty([*leading, 1], "float32"))
    words = -(-groups // 4)
    if layout == "packed":
        return Quantised(codes, empty([words, -(-tokens // 4) * 4], "int32").T[:tokens])
    sizes = [*leading, groups] if layout == "linear" else [scale_bytes // (4 * words), 4 * words]
    return Quantised(codes, empty(sizes, "uint8"))
