"""Fused communication for LLM inference, through the commd daemon."""

from commd import _native, moe
from commd.all_reduce import AllReduceBuffer
from commd.arena_pool import ArenaPool
from commd.balanced import ExpertWeights
from commd.buffer import Buffer, Stop
from commd.client import Client, connect
from commd.dispatched import Dispatched, Handle, HostCounts, Plan, RowCounts, TokenCounts
from commd.elastic import ExpertTables, Members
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
    SpoiledError,
    UnavailableError,
)
from commd.moe_buffer import MoeBuffer
from commd.private_daemon import PrivateDaemon, start_daemon
from commd.routing import round_robin_placement, route_grouped, route_softmax
from commd.stages import ExpertRows, Norm, Quantise, Quantised

__version__: str = _native.version

__all__ = [
    "AbortedError",
    "AllReduceBuffer",
    "ArenaPool",
    "Buffer",
    "Client",
    "ConflictError",
    "DeadlineError",
    "Dispatched",
    "Error",
    "ExpertRows",
    "ExpertTables",
    "ExpertWeights",
    "Handle",
    "HostCounts",
    "InternalError",
    "InvalidArgumentError",
    "Members",
    "MismatchError",
    "MoeBuffer",
    "Norm",
    "NotFoundError",
    "OutOfMemoryError",
    "PermissionDeniedError",
    "Plan",
    "PrivateDaemon",
    "Quantise",
    "Quantised",
    "RowCounts",
    "SpoiledError",
    "Stop",
    "TokenCounts",
    "UnavailableError",
    "connect",
    "moe",
    "round_robin_placement",
    "route_grouped",
    "route_softmax",
    "start_daemon",
]
