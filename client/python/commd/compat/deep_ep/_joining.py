"""What DeepEP's two buffer classes share: how they are made, and how they refuse a call."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from commd import _refusals
from commd._groups import members_of
from commd.compat._channel import Channel
from commd.compat._fallback import Offer
from commd.compat._takeover import original, replaced
from commd.errors import InvalidArgumentError

collective = _refusals.collective(lambda given: given[0]._channel.buffer)
"""For the calls that every rank makes."""


def bind(init: Callable[..., None], arguments: Any, options: Any) -> dict[str, Any]:
    """A constructor's arguments by name, with those that it does not know as "unknown"."""
    bound = inspect.signature(init).bind(None, *arguments, **options)
    bound.apply_defaults()
    return bound.arguments


def make(
    cls: type, home: tuple[str, str], given: dict[str, Any], objection: str | None, **options: Any
) -> Any:
    """A `cls` that has joined its channel, or None if the class at `home` is to serve instead."""
    if given["unknown"]:
        objection = f"commd does not have the option {min(given['unknown'])}"

    def serve(offer: Offer) -> Any:
        made: Any = object.__new__(cls)
        made._channel = channel = Channel(offer, getattr(cls, "_framework", None), **options)
        # Handles and hooks may outlive their buffer, and must not keep its memory.
        weakref.finalize(made, channel.buffer.close)
        offer.announce(channel.buffer, "every call")
        return made

    members = members_of(given.get("comm") if given["group"] is None else given["group"])
    return Offer(members, f"DeepEP's {home[1]}", lambda: original(*home)).take(serve, objection)


def refuse(cls: type, home: tuple[str, str], reason: str, *names: str) -> None:
    """Gives `cls` methods that raise. Those for size hints ask the original, if there is one."""

    def method(name: str) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            if name.startswith("get_") and home in replaced:
                return getattr(replaced[home], name)(*arguments, **options)
            raise InvalidArgumentError(f"{name} is not supported: {reason}")

        return staticmethod(call)

    for name in names:
        setattr(cls, name, method(name))


def need_rows(name: str, tensor: Any) -> None:
    if getattr(tensor, "ndim", 0) < 2:
        found = (
            f"has shape {list(tensor.shape)}"
            if hasattr(tensor, "shape")
            else f"is a {type(tensor).__name__}"
        )
        raise InvalidArgumentError(f"{name} {found}, but must be a tensor of rows")
