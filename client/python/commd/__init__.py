"""Fused communication for LLM inference, through the commd daemon."""

from commd import _native
from commd.all_reduce import AllReduceBuffer
from commd.buffer import Buffer
from commd.client import Client, connect
from commd.dispatched import Dispatched, Handle, RowCounts, TokenCounts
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
from commd.moe import MoeBuffer
from commd.routing import round_robin_placement, route_grouped, route_softmax

__version__: str = _native.version

__all__ = [
    "AbortedError",
    "AllReduceBuffer",
    "Buffer",
    "Client",
    "ConflictError",
    "DeadlineError",
    "Dispatched",
    "Error",
    "Handle",
    "InternalError",
    "InvalidArgumentError",
    "MismatchError",
    "MoeBuffer",
    "NotFoundError",
    "OutOfMemoryError",
    "PermissionDeniedError",
    "RowCounts",
    "TokenCounts",
    "UnavailableError",
    "connect",
    "round_robin_placement",
    "route_grouped",
    "route_softmax",
]
