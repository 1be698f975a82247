"""From the arguments of MoE calls to the native module's."""

from typing import Any

from commd import _native
from commd.balanced import ExpertWeights
from commd.dispatched import Dispatched, Handle
from commd.errors import InvalidArgumentError


def settle(
    asked: dict[str, Any], handle: Handle | None, placement: object, out: Dispatched | None
) -> dict[str, Any]:
    """Fills in the arrangement from the handle, or else from `out`, or else with the defaults."""
    given = {name: value for name, value in asked.items() if value is not None}
    if out is not None and not isinstance(out, Dispatched):
        raise InvalidArgumentError("out is not the result of a dispatch")
    if handle is None:
        defaults = {"layout": "flat", "alignment": 1} if out is None else out.handle._arrangement()
        return asked | defaults | given
    native_handle(handle)
    if placement is not None:
        raise InvalidArgumentError("a handle has had its placement, and takes no other")
    fixed = handle._arrangement()
    for name, value in given.items():
        if value != fixed[name]:
            raise InvalidArgumentError(f"the handle has {name}={fixed[name]!r}, not {value!r}")
    return fixed


def count_slots(prefetch: object, balanced: bool) -> int:
    if not isinstance(prefetch, list | tuple):
        raise InvalidArgumentError("prefetch is not a list of ExpertWeights")
    if not prefetch:
        return 0
    if not balanced or not all(isinstance(weights, ExpertWeights) for weights in prefetch):
        raise InvalidArgumentError("prefetch takes ExpertWeights, and only for a balanced dispatch")
    counts: set[int] = {weights.slots.shape[0] for weights in prefetch}
    if len(counts) > 1:
        raise InvalidArgumentError(
            f"the weights to prefetch differ in their slots: {sorted(counts)}"
        )
    return counts.pop()


def as_rows(tensor: Any) -> object:
    """A vector has a number for each token."""
    return tensor[:, None] if getattr(tensor, "ndim", 0) == 1 else tensor


def native_handle(handle: object) -> _native.MoeHandle:
    if not isinstance(handle, Handle):
        raise InvalidArgumentError(f"handle is a {type(handle).__name__}, not that of a dispatch")
    if handle._overwritten:
        raise InvalidArgumentError("the handle is stale: a later dispatch had its result as `out`")
    return handle._native
