"""The all-reduce buffer behind a drop-in, and the plain sum on it."""

import collections
import functools
import math
import weakref
from typing import Any

from commd import _frameworks
from commd._arguments import Pdl
from commd._native import max_hidden
from commd._refusals import collective
from commd.all_reduce import AllReduceBuffer
from commd.compat import _custom_ops
from commd.compat._fallback import Offer
from commd.errors import AbortedError, InvalidArgumentError

PDL: Pdl = "start"
"""Always safe. A kernel that follows may count on this one having ended, as its original would."""

_ROW_VALUES = 8192

_made: collections.Counter[str] = collections.Counter()
_buffers: "weakref.WeakValueDictionary[str, AllReduceBuffer]" = weakref.WeakValueDictionary()


class Reducer:
    """Takes any size and dtype.

    A custom op cannot take an object, and so takes its `key`. That names the group, so compiled
    code from another run of the program finds the like buffer, and never another group's.
    """

    def __init__(
        self, offer: Offer, max_tokens: int, hidden: int, dtype: object = "bfloat16"
    ) -> None:
        self.buffer = offer.join(
            offer.peers.client().all_reduce_buffer,
            "sum",
            max_tokens=max_tokens,
            hidden=hidden,
            dtype=dtype,
            any_dtype=True,
        )
        kind = f"{offer.owner} of group {offer.peers.group_name}"
        _made[kind] += 1
        self.key = f"{kind}, number {_made[kind]}"
        _buffers[self.key] = self.buffer

    @classmethod
    def for_bytes(cls, offer: Offer, size: int) -> "Reducer":
        """Slots stop growing long before the most that this asks for."""
        tokens = -(-size // (2 * _ROW_VALUES))
        return cls(offer, min(max(tokens, 1), 2048), _ROW_VALUES)


def buffer_of(key: str) -> AllReduceBuffer:
    buffer = _buffers.get(key)
    if buffer is None:
        raise AbortedError(f"there is no workspace for {key}; it was freed, or never made")
    return buffer


def find_buffer(key: str | None) -> AllReduceBuffer | None:
    return _buffers.get(key or "")


workspace_call = collective(
    lambda given: find_buffer(next((a.commd_key for a in given if hasattr(a, "commd_key")), None))
)
"""For a collective call, one of whose arguments has its buffer's key as `commd_key`."""

keyed_call = collective(lambda given: find_buffer(given[0]))
"""For a custom op, which compiled code calls with no layer above it. The key comes first."""


def count_bytes(tensor: Any) -> int:
    size: int = math.prod(tensor.shape) * tensor.element_size()
    return size


@functools.lru_cache(256)
def row_values(count: int) -> int:
    """The longest rows, within reason, into which `count` values divide."""
    return next(size for size in range(min(max(count, 1), _ROW_VALUES), 0, -1) if count % size == 0)


def as_rows(name: str, tensor: Any, width: int) -> Any:
    """A view, or an error. A copy would not receive the results."""
    if tensor is None or (len(shape := tensor.shape) == 2 and shape[1] == width):
        return tensor
    count = math.prod(shape)
    if width < 1 or count % width:
        raise InvalidArgumentError(f"{name} of shape {list(shape)} is not rows of {width}")
    if count and not tensor.is_contiguous():
        raise InvalidArgumentError(f"{name} must be contiguous")
    return tensor.reshape([count // width, width])


def is_dense(tensor: Any) -> bool:
    """Whether it is contiguous, with its dimensions in some order."""
    if tensor.is_contiguous():
        return True
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def _in_order(name: str, tensor: Any) -> Any:
    """A copy if it is transposed, since a peer's or the output may be laid out otherwise."""
    if tensor.is_contiguous():
        return tensor
    if not is_dense(tensor):
        raise InvalidArgumentError(f"{name} has gaps: its strides are {list(tensor.stride())}")
    return tensor.contiguous()


@_custom_ops.custom_op("all_reduce", "str key, Tensor x, Tensor(a!) out")
@keyed_call
def all_reduce(key: str, x: Any, out: Any) -> None:
    """Sums the values in row-major order, whatever the shapes."""
    buffer, rows, summed = buffer_of(key), out, out
    _frameworks.of("out", out)
    shape = x.shape
    plain = x.is_contiguous() and out.is_contiguous() and out.shape == shape
    if not (plain and len(shape) > 1 and 256 <= shape[-1] <= max_hidden):
        width = row_values(math.prod(shape))
        x, summed = as_rows("inp", _in_order("inp", x), width), _in_order("out", out)
        rows = as_rows("out", summed, width)
    buffer.all_reduce(x, out=rows, pdl=PDL)
    if summed is not out:
        out.copy_(summed)
