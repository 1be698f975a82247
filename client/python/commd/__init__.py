"""Fused communication for LLM inference, through the commd daemon."""

from commd import _native
from commd.all_reduce import AllReduceBuffer
from commd.client import Client, connect
from commd.errors import (
    AbortedError,
    ConflictError,
    DeadlineError,
    Error,
    InternalError,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    OutOfMemoryError,
    PermissionDeniedError,
    UnavailableError,
)

__version__: str = _native.version

__all__ = [
    "AbortedError",
    "AllReduceBuffer",
    "Client",
    "ConflictError",
    "DeadlineError",
    "Error",
    "InternalError",
    "InvalidArgumentError",
    "MismatchError",
    "NotFoundError",
    "OutOfMemoryError",
    "PermissionDeniedError",
    "UnavailableError",
    "connect",
]
