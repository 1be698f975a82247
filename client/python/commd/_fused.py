"""Makes the outputs of an all-reduce buffer's calls, and checks what it needs for that."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from commd import _arguments, _frameworks
from commd._native import NarrowFormat, max_rank_tokens
from commd.errors import InvalidArgumentError
from commd.stages import ExpertRows, Norm, Quantise, Quantised

Stage = TypeVar("Stage")

_DEFAULT_LAYOUTS = {"fp8_group": "packed", "nvfp4": "128x4"}


class Stages(NamedTuple):
    """Of a sandwich, as the caller gave them."""

    post_norm: Norm | None
    scales: tuple[float, float] | None
    next_norm: Norm | None
    weight_bias: float
    quantise: Quantise | None

    def check(self) -> None:
        for name, norm in (("post_norm", self.post_norm), ("next_norm", self.next_norm)):
            _stage(name, Norm() if norm is None else norm, Norm)
        if self.scales is not None and (
            not isinstance(self.scales, Sequence) or len(self.scales) != 2
        ):
            raise InvalidArgumentError(f"scales {self.scales!r} is not a pair of numbers")


class Narrow(NamedTuple):
    """A `Quantise` with its outputs, as the extension reads it."""

    to: NarrowFormat
    factor: object
    codes: object
    scales: object


def outputs(
    x: Any, tokens: int | None, has_norm: bool, quantise: object, out: Any, residual_out: Any
) -> tuple[Any, Narrow | None, Any, Any]:
    """Makes those that are missing. A gather gives its `tokens`.

    Returns the call's first result, its quantised and unquantised parts, and the second result.
    """
    if residual_out is None:
        residual_out = new_rows(x, tokens)
    elif isinstance(x, ExpertRows) and x.row_map is None:
        _check_dense_tokens(own_tokens(x) if tokens is None else tokens, residual_out)
    if quantise is None:
        if out is None and has_norm:
            out = new_rows(x, tokens)
        return out, None, out, residual_out
    quantise = _stage("quantise", quantise, Quantise)
    to = _narrow_format(quantise)
    if out is None:
        out = _new_quantised(quantise.format, to, _output_shape(x, tokens), _leading_tensor(x))
    out = _stage("out", out, Quantised)
    if quantise.keep_unquantised and out.unquantised is None:
        out = out._replace(unquantised=new_rows(x, tokens))
    return out, Narrow(to, quantise.factor, out.codes, out.scales), out.unquantised, residual_out


def new_rows(x: Any, tokens: int | None) -> Any:
    """By default, for the tokens of `x`."""
    if tokens is None and not isinstance(x, ExpertRows):
        return _frameworks.empty_like(x)
    like = _leading_tensor(x)
    return framework_of(x).empty(_output_shape(x, tokens), like.dtype, like)


def framework_of(x: Any) -> _frameworks.Framework:
    return _frameworks.of("input", x.rows if isinstance(x, ExpertRows) else x)


def own_tokens(x: Any) -> int:
    return math.prod(_input_shape(x)[:-1])


def gathered_tokens(x: Any, counts: list[int], world_size: int) -> int:
    return sum(counts) if counts else world_size * own_tokens(x)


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


def check_own_tokens(x: Any, count: int | None) -> None:
    """libcommd sees dense rows in two dimensions, and would cut them into other experts."""
    if isinstance(x, ExpertRows) and x.row_map is None and count not in (None, own_tokens(x)):
        raise InvalidArgumentError(
            f"the expert rows have {own_tokens(x)} tokens, but this rank's count is {count}"
        )


def _stage(name: str, value: object, kind: type[Stage]) -> Stage:
    if not isinstance(value, kind):
        raise InvalidArgumentError(
            f"{name} has type {type(value).__name__}, not commd.{kind.__name__}"
        )
    return value


def _leading_tensor(x: Any) -> Any:
    framework_of(x)
    return x.rows if isinstance(x, ExpertRows) else x


def _output_shape(x: Any, tokens: int | None) -> list[int]:
    shape = _input_shape(x)
    return shape if tokens is None else [tokens, shape[-1]]


def _input_shape(x: Any) -> list[int]:
    shape = list(_leading_tensor(x).shape)
    if not shape:
        raise InvalidArgumentError("input is a scalar; it needs at least one dimension")
    if not isinstance(x, ExpertRows):
        return shape
    if x.row_map is not None:
        _frameworks.of("row_map", x.row_map)
        if len(x.row_map.shape) < 2:
            raise InvalidArgumentError(f"row_map is {list(x.row_map.shape)}, not [tokens, top_k]")
        return [*x.row_map.shape[:-1], shape[-1]]
    if len(shape) != 3:
        raise InvalidArgumentError(
            f"without row_map, the expert rows must be [experts, tokens, hidden], not {shape}"
        )
    return shape[1:]


def _check_dense_tokens(wanted: int, residual_out: Any) -> None:
    """For the same reason as `check_own_tokens`."""
    _frameworks.of("residual_out", residual_out)
    tokens = math.prod(residual_out.shape[:-1])
    if tokens != wanted:
        raise InvalidArgumentError(
            f"residual_out has {tokens} tokens, but the expert rows give {wanted}"
        )


def _narrow_format(quantise: Quantise) -> NarrowFormat:
    size = 128 if quantise.group_size is None else quantise.group_size
    layout = quantise.layout or _DEFAULT_LAYOUTS.get(str(quantise.format), "linear")
    to = NarrowFormat(quantise.format, layout, size)
    if quantise.group_size is not None and quantise.format != "fp8_group":
        raise InvalidArgumentError(f"{quantise.format} takes no group_size")
    return to


def _new_quantised(name: str, to: NarrowFormat, shape: list[int], like: Any) -> Quantised:
    library, layout = _frameworks.of("input", like), to.layout
    *leading, hidden = shape
    tokens = math.prod(leading)
    scale_bytes = to.scale_bytes(tokens, hidden)

    def empty(sizes: list[int], dtype: str) -> Any:
        return library.empty(sizes, library.dtype(dtype), like)

    if name == "nvfp4":
        codes, groups = empty([*leading, hidden // 2], "uint8"), hidden // 16
    else:
        codes, groups = empty(shape, "float8_e4m3fn"), hidden // max(to.group_size, 1)
    if name == "fp8_static":
        return Quantised(codes)
    if name == "fp8_token":
        return Quantised(codes, empty([*leading, 1], "float32"))
    words = -(-groups // 4)
    if layout == "packed":
        return Quantised(codes, empty([words, -(-tokens // 4) * 4], "int32").T[:tokens])
    sizes = [*leading, groups] if layout == "linear" else [scale_bytes // (4 * words), 4 * words]
    return Quantised(codes, empty(sizes, "uint8"))
