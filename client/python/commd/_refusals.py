"""A call that is not made must be counted, or the rank's next would pair with its peers' last."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from commd.errors import ConflictError, SpoiledError

if TYPE_CHECKING:
    from commd.buffer import Buffer

Call = TypeVar("Call", bound=Callable[..., Any])


def claim(error: BaseException) -> bool:
    """True only the first time, so that one call counts once however many layers it has.

    The extension claims whatever libcommd raises, since libcommd counts its own refusals.
    """
    is_new = not hasattr(error, "_commd_claimed")
    vars(error)["_commd_claimed"] = True
    return is_new


def collective(find_buffer: Callable[[list[Any]], "Buffer | None"]) -> Callable[[Call], Call]:
    """For a call that every rank makes. To refuse its arguments, it need only raise.

    `find_buffer` takes those arguments. A mask, a suspension or a graph capture is no fault of the
    call's, and does not count.
    """

    def decorate(function: Call) -> Call:
        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            try:
                return function(*args, **options)
            except Exception as error:
                if claim(error) and not isinstance(error, ConflictError | SpoiledError):
                    given = [*args, *options.values()]
                    if (buffer := find_buffer(given)) is not None:
                        buffer._count_refusal(given, error)
                raise

        return cast(Call, call)

    return decorate


operation = collective(lambda given: given[0])
"""For a buffer's own methods."""
