"""The tensors that a dispatch fills."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from commd import _arguments, _native
from commd._frameworks import Framework
from commd.dispatched import Dispatched
from commd.errors import InvalidArgumentError

_CODES = {"nvfp4": "uint8", "int8_by_expert": "int8"}
_SCALES = {"fp8_block_ue8m0": "int32", "mxfp8": "uint8", "nvfp4": "uint8"}

Sizes = tuple[tuple[int, ...], Any]
"""A shape and a dtype."""
Empty = Callable[[Sequence[int], Any], Any]
"""Makes a tensor of some `Sizes`."""


class Outputs(NamedTuple):
    """The tensors of `DispatchCall.run`, which are contiguous, or else their `Sizes`."""

    x: Any
    scales: Any
    words: Any
    topk_idx: Any
    topk_weights: Any
    sources: Any
    extras: list[Any]


def row_of(tensor: Any) -> Sizes:
    return (tensor.shape[-1],) if tensor.ndim > 1 else (), tensor.dtype


@functools.lru_cache(256)
def describe_outputs(
    library: Framework,
    shape: _native.DispatchShape,
    x: Sizes,
    scales: Sizes | None,
    extras: tuple[Sizes, ...],
    id_dtype: Any,
    quantise: str,
    column_major_scales: bool,
    has_weights: bool,
    wants_sources: bool,
) -> Outputs:
    """Takes a row of each input."""
    layout = shape.arrangement.layout
    rows: tuple[int, ...] = (shape.arrangement.rows,)
    if layout in ("batched", "rank_major"):
        rows = rows[0] // shape.run_rows, shape.run_rows
    is_expanded = layout in ("batched", "grouped")
    choices = rows if is_expanded else (*rows, shape.top_k)
    int32 = library.dtype("int32")

    def received(row: Sizes) -> Sizes:
        return rows + row[0], row[1]

    def describe_scales() -> Sizes:
        if scales is not None and not column_major_scales:
            return received(scales)
        name = _arguments.dtype_name(scales[1]) if scales else _SCALES.get(quantise, "float32")
        if column_major_scales:
            dtype = library.dtype("float32" if name == "float32" else "int32")
            return (*rows[:-1], shape.scale_bytes // 4, rows[-1]), dtype
        return (*rows, shape.scale_bytes // (1 if name == "uint8" else 4)), library.dtype(name)

    if quantise != "none":
        x = (shape.row_bytes,), library.dtype(_CODES.get(quantise, "float8_e4m3fn"))
    return Outputs(
        received(x),
        describe_scales() if shape.scale_bytes else None,
        ((shape.handle_words,), int32),
        None if is_expanded else (choices, id_dtype),
        (choices, library.dtype("float32")) if has_weights else None,
        (rows, int32) if wants_sources else None,
        [received(extra) for extra in extras],
    )


def make_outputs(sizes: Outputs, empty: Empty) -> Outputs:
    x, scales, words, ids, weights, sources, extras = sizes
    return Outputs(
        empty(*x),
        scales and empty(*scales),
        empty(*words),
        ids and empty(*ids),
        weights and empty(*weights),
        sources and empty(*sources),
        [empty(*extra) for extra in extras],
    )


def reuse_outputs(earlier: Dispatched, sizes: Outputs, column_major_scales: bool) -> Outputs:
    """Refuses them unless they have just those sizes."""
    if earlier._column_major_scales != column_major_scales:
        raise InvalidArgumentError(f"out has column_major_scales={earlier._column_major_scales}")
    scales = earlier.scales.mT if column_major_scales else earlier.scales
    small = earlier.topk_idx, earlier.topk_weights, earlier.sources
    outputs = Outputs(earlier.x, scales, earlier.handle._words, *small, earlier.extras)

    def describe(tensor: Any) -> object:
        if isinstance(tensor, list):
            return [describe(item) for item in tensor]
        return None if tensor is None else (tuple(tensor.shape), tensor.dtype)

    for name, tensor, wanted in zip(Outputs._fields, outputs, sizes, strict=True):
        if describe(tensor) != wanted:
            field = "handle" if name == "words" else name
            raise InvalidArgumentError(
                f"out.{field} is {describe(tensor)}, but this call gives {wanted}"
            )
    return outputs
