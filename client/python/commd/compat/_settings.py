"""The environment variables of the drop-ins."""

import os
import sys

from commd.errors import InvalidArgumentError
from commd_plugin import is_set

MIB = 1 << 20
NO_FALLBACK = "COMMD_NO_FALLBACK"
LIBRARIES = ("beam", "deep_ep", "flashinfer", "sglang", "vllm")


def check() -> None:
    """Raises if any is mistyped."""
    disabled_libraries()
    may_fall_back()
    given_bytes()


def disabled_libraries() -> set[str]:
    words = os.environ.get("COMMD_DISABLE", "").lower().split(",")
    listed = {word.strip() for word in words} - {"", "0"}
    if "1" in listed:
        return set(LIBRARIES)
    if unknown := listed.difference(LIBRARIES):
        raise InvalidArgumentError(
            f"COMMD_DISABLE has {min(unknown)!r}, not 1 or any of {', '.join(LIBRARIES)}"
        )
    return listed


def may_fall_back() -> bool:
    try:
        return not is_set(NO_FALLBACK)
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from None


def given_bytes() -> int:
    """The user gives commd every call up to this size, whatever the engine would do with it."""
    text = os.environ.get("COMMD_MAX_MIB", "")
    try:
        size = float(text.strip() or 0) * MIB
        if size >= 0:
            return int(min(size, sys.maxsize))
    except ValueError:
        pass
    raise InvalidArgumentError(f"COMMD_MAX_MIB is {text!r}, not a number of MiB")


def unless_set(variable: str, value: object) -> object:
    """A default for a buffer's option that gives way to its variable."""
    return None if os.environ.get(variable) else value
