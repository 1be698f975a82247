"""A call that is not made must be counted, or the rank's next would pair with its peers' last."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from commd.errors import ConflictError, SpoiledError

Call = TypeVar("Call", bound=Callable[..., Any])
Count = Callable[[list[Any]], None]
"""Takes the call's arguments, in which it finds the buffer."""


def claim(error: Exception) -> bool:
    """True only the first time, so that one call counts once however many layers it has."""
    is_new = not hasattr(error, "_commd_claimed")
    vars(error)["_commd_claimed"] = True
    return is_new


def _counting(count: Count, is_refusal: Callable[[Exception], bool]) -> Callable[[Call], Call]:
    def decorate(function: Call) -> Call:
        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            try:
                return function(*args, **options)
            except Exception as error:
                if claim(error) and is_refusal(error):
                    count([*args, *options.values()])
                raise

        return cast(Call, call)

    return decorate


def operation(method: Call) -> Call:
    """For a buffer's own call, which counts all but what Python refuses, as a mistyped keyword."""
    return _counting(
        lambda given: given[0]._count_refusal(*given), lambda error: isinstance(error, TypeError)
    )(method)


def layer_call(count: Count) -> Callable[[Call], Call]:
    """For a call that is built on operations, and that need only raise to refuse its arguments.

    A mask, a suspension or a graph capture is no fault of the call's.
    """
    return _counting(count, lambda error: not isinstance(error, ConflictError | SpoiledError))
