"""Checks of arguments that name the one at fault, and the values that each choice may have."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from commd.errors import InvalidArgumentError

Algorithm = Literal["auto", "one_shot", "two_shot"]
Backend = Literal["host", "cuda"]
Launch = Literal["auto", "daemon", "inline"]
OnFault = Literal["raise", "exit"]
Pdl = bool | Literal["start"] | None
Role = Literal["mixed", "prefill", "decode"]
Layout = Literal["flat", "batched", "grouped", "rank_major"]
Quantisation = Literal[
    "none",
    "fp8_block",
    "fp8_block_pow2",
    "fp8_block_ue8m0",
    "fp8_token",
    "fp8_tensor",
    "mxfp8",
    "nvfp4",
    "fp8_by_expert",
    "int8_by_expert",
]
NormQuantisation = Literal["fp8_static", "fp8_token", "fp8_group", "nvfp4"]
ScaleLayout = Literal["linear", "128x4", "8x4", "packed"]

DTYPES = ("bfloat16", "float16", "float32")

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def choice(name: str, value: object, choices: Sequence[str]) -> int:
    if value not in choices:
        raise InvalidArgumentError(f"{name} {value!r} is not one of {', '.join(choices)}")
    return choices.index(value)


def dtype_name(dtype: object) -> str:
    """Takes a name, or any framework's dtype."""
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()
    return _SHORT_DTYPES.get(name, name)


def integer(name: str, value: Any, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} {value!r} is not an integer") from None
    if number.bit_length() >= bits:
        raise InvalidArgumentError(f"{name} {number} overflows {bits} bits")
    return number


def optional_integer(name: str, value: Any, bits: int = 64) -> int | None:
    return None if value is None else integer(name, value, bits)


def integers(name: str, values: Any, bits: int = 64) -> list[int]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, Iterable):
        raise InvalidArgumentError(f"{name} {values!r} is not a list of integers")
    return [integer(name, value, bits) for value in values]


def uids(name: str, values: Any) -> list[int]:
    if not isinstance(values, Iterable):
        raise InvalidArgumentError(f"{name} {values!r} is not a list of uids")
    numbers = [integer(name, value, 33) for value in values]
    if any(number < 0 for number in numbers):
        raise InvalidArgumentError(f"{name} {numbers} has a negative uid")
    return numbers


def real(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgumentError(f"{name} {value!r} is not a number") from None


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise InvalidArgumentError(f"{name} {value!r} is not a printable string")
    return value
