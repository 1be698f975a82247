"""Making the tensors that a dispatch fills."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from commd import _arguments, _native
from commd._frameworks import Framework
from commd.dispatched import Dispatched
from commd.errors import InvalidArgumentError

_CODES = {"nvfp4": "uint8", "int8_by_expert": "int8"}
_SCALES = {"fp8_block_ue8m0": "int32", "mxfp8": "uint8", "nvfp4": "uint8"}


class Inputs(NamedTuple):
    x: Any
    scales: Any
    extras: Sequence[Any]
    id_dtype: Any
    quantise: str
    column_major_scales: bool
    has_weights: bool
    wants_sources: bool


class Outputs(NamedTuple):
    """Contiguous. These are the tensors of `DispatchCall.run`."""

    x: Any
    scales: Any
    words: Any
    topk_idx: Any
    topk_weights: Any
    sources: Any
    extras: list[Any]


MakeOutputs = Callable[[Inputs, _native.DispatchShape, Framework], Outputs]
Sizes = tuple[list[int], Any]
"""A tensor's shape and dtype."""


def describe_outputs(inputs: Inputs, shape: _native.DispatchShape, library: Framework) -> Outputs:
    """With `Sizes` in place of tensors."""
    return make_outputs(inputs, shape, library, lambda sizes, dtype: (list(sizes), dtype))


def reuse_outputs(
    earlier: Dispatched, inputs: Inputs, shape: _native.DispatchShape, library: Framework
) -> Outputs:
    """Refuses them unless they are just what `make_outputs` would give."""
    if earlier._column_major_scales != inputs.column_major_scales:
        raise InvalidArgumentError(f"out has column_major_scales={earlier._column_major_scales}")
    scales = earlier.scales.mT if inputs.column_major_scales else earlier.scales
    small = earlier.topk_idx, earlier.topk_weights, earlier.sources
    outputs = Outputs(earlier.x, scales, earlier.handle._words, *small, earlier.extras)

    def describe(tensor: Any) -> object:
        if isinstance(tensor, list):
            return [describe(item) for item in tensor]
        return None if tensor is None else (list(tensor.shape), tensor.dtype)

    needed = describe_outputs(inputs, shape, library)
    for name, tensor, wanted in zip(Outputs._fields, outputs, needed, strict=True):
        if describe(tensor) != wanted:
            field = "handle" if name == "words" else name
            raise InvalidArgumentError(
                f"out.{field} is {describe(tensor)}, but this call gives {wanted}"
            )
    return outputs


def make_outputs(
    inputs: Inputs,
    shape: _native.DispatchShape,
    library: Framework,
    empty: Callable[[Sequence[int], Any], Any],
) -> Outputs:
    layout = shape.arrangement.layout
    rows = [shape.arrangement.rows]
    if layout in ("batched", "rank_major"):
        rows = [rows[0] // shape.run_rows, shape.run_rows]
    choices = rows if layout in ("batched", "grouped") else [*rows, shape.top_k]
    int32 = library.dtype("int32")

    def like(tensor: Any) -> Any:
        return empty([*rows, *tensor.shape[1:][-1:]], tensor.dtype)

    def make_x() -> Any:
        if inputs.quantise == "none":
            return empty([*rows, inputs.x.shape[-1]], inputs.x.dtype)
        return empty(
            [*rows, shape.row_bytes], library.dtype(_CODES.get(inputs.quantise, "float8_e4m3fn"))
        )

    def make_scales() -> Any:
        if inputs.scales is not None and not inputs.column_major_scales:
            return like(inputs.scales)
        name = _SCALES.get(inputs.quantise, "float32")
        if inputs.scales is not None:
            name = _arguments.dtype_name(inputs.scales.dtype)
        if inputs.column_major_scales:
            dtype = library.dtype("float32" if name == "float32" else "int32")
            return empty([*rows[:-1], shape.scale_bytes // 4, rows[-1]], dtype)
        return empty(
            [*rows, shape.scale_bytes // (1 if name == "uint8" else 4)], library.dtype(name)
        )

    return Outputs(
        make_x(),
        make_scales() if shape.scale_bytes else None,
        empty([shape.handle_words], int32),
        None if choices is rows else empty(choices, inputs.id_dtype),
        empty(choices, library.dtype("float32")) if inputs.has_weights else None,
        empty(rows, int32) if inputs.wants_sources else None,
        [like(extra) for extra in inputs.extras],
    )
