"""A call that is not made must be counted, or the rank's next would pair with its peers' last."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from commd.errors import ConflictError, Error, SpoiledError

Method = TypeVar("Method", bound=Callable[..., Any])
Count = Callable[[Any, object], None]
"""Takes the method's object, and its first argument, whose library gives the stream."""


def claim(error: Exception) -> bool:
    """True only the first time, so that one call counts once however many layers it has."""
    is_new = not hasattr(error, "_commd_claimed")
    vars(error)["_commd_claimed"] = True
    return is_new


def _counting(count: Count, unless: tuple[type[Error], ...]) -> Callable[[Method], Method]:
    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **options: Any) -> Any:
            try:
                return method(self, *args, **options)
            except Exception as error:
                if claim(error) and not isinstance(error, unless):
                    count(self, args[0] if args else None)
                raise

        return cast(Method, call)

    return decorate


def operation(method: Method) -> Method:
    """For a buffer's own call. libcommd counts its errors, and this counts Python's."""
    return _counting(lambda buffer, like: buffer._count_refusal(like), (Error,))(method)


def layer_call(count: Count) -> Callable[[Method], Method]:
    """For a call that is built on operations, and that need only raise to refuse its arguments.

    A mask, a suspension or a graph capture is no fault of the call's.
    """
    return _counting(count, (ConflictError, SpoiledError))
