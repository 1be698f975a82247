"""Reaching the daemon, and joining its buffers."""

import os
from collections.abc import Iterable
from typing import Any, cast

from commd import _arguments, _frameworks, _native, _nodes
from commd._arguments import Backend, Launch, OnFault, Role, integer
from commd.all_reduce import AllReduceBuffer
from commd.errors import InvalidArgumentError
from commd.moe_buffer import MoeBuffer

_PLACING = ("group", "rank", "world_size", "nodes", "join_token")


class Client:
    """Made by `connect`."""

    def __init__(self, native: _native.Client) -> None:
        self.backend = cast(Backend, native.backend)
        self.socket: str = native.socket
        self.namespace: str = native.namespace
        self._native = native

    def all_reduce_buffer(
        self,
        name: str,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: object = None,
        job: str | None = None,
        max_tokens: int,
        hidden: int,
        dtype: object = "bfloat16",
        arena_bytes: int | None = None,
        one_shot_max_bytes: int | None = None,
        any_dtype: bool = False,
        multicast: bool = False,
        nodes: int = 1,
        join_token: str | None = None,
        peer_access: bool = True,
        allowed_uids: Iterable[int] = (),
        device: int | None = None,
        launch: Launch | None = None,
        timeout: float | None = None,
        join_timeout: float | None = None,
        on_fault: OnFault | None = None,
        _may_relay: bool = True,
        _purpose: dict[str, str] | None = None,
    ) -> AllReduceBuffer:
        """Creates or joins a buffer, and waits for all of its ranks.

        In place of a rank that a running group has lost, it waits for that group's reset.
        `max_tokens` and `hidden` size the memory; calls may exceed the one and differ in the other.
        With `any_dtype`, they may differ in `dtype` too.
        Inputs of up to `one_shot_max_bytes` go one-shot; `commctl bench --cutoff` measures it.
        With `multicast`, daemon launch sends two-shot's sums by NVLink multicast if it can.
        `device` is a CUDA ordinal: by default the current one, and in a process that has none yet,
        a node's ranks take the GPUs in turn. The last four default to
        COMMD_LAUNCH, COMMD_TIMEOUT, COMMD_JOIN_TIMEOUT and COMMD_ON_FAULT, or else to "auto",
        600 seconds twice, and "raise".

        A PyTorch, Paddle or MPI `group` stands for `rank` and `world_size`, and may span nodes.
        Without one, a buffer that does needs `nodes` and a `join_token`. Without `peer_access`,
        NCCL carries the traffic within a node too.

        Ranks form a group only with those of the same `group`, or else of the same `job`: by
        default COMMD_JOB, or what the launcher's variables say. So must a replacement.
        """
        place, given = self._locate(locals())
        return AllReduceBuffer(self._native.all_reduce_buffer(given), name, place, self._native)

    def moe_buffer(
        self,
        name: str,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        group: object = None,
        job: str | None = None,
        max_tokens: int,
        hidden: int,
        num_experts: int,
        top_k: int,
        dtype: object = "bfloat16",
        role: Role = "mixed",
        elastic: bool = False,
        first_ranks: Iterable[int] | None = None,
        mask_lost: bool = False,
        shared_arenas: bool = False,
        arena_bytes: int | None = None,
        nodes: int = 1,
        join_token: str | None = None,
        peer_access: bool = True,
        allowed_uids: Iterable[int] = (),
        device: int | None = None,
        launch: Launch | None = None,
        timeout: float | None = None,
        join_timeout: float | None = None,
        on_fault: OnFault | None = None,
        _may_relay: bool = True,
        _purpose: dict[str, str] | None = None,
        _any_shape: bool = False,
        _outlives_mask: bool = False,
    ) -> MoeBuffer:
        """Like `all_reduce_buffer`, for expert-parallel dispatch and combine.

        `max_tokens` is the most that one rank dispatches in a call. `hidden`, `top_k`, `dtype` and
        `role` size the memory; a call may differ in them if it fits.

        If it is `elastic`, `world_size` is the most ranks that it can have. It starts with
        `first_ranks`, and any other rank waits here for `change_members`. With `mask_lost`, one
        that dies, closes or misses the deadline is masked. Each of those two implies `elastic`.
        `shared_arenas` lets `ExpertWeights.of_rank` work under daemon launch.
        """
        if first_ranks is not None:
            first_ranks, elastic = _arguments.integers("first_ranks", first_ranks, 32), True
            if not first_ranks:
                raise InvalidArgumentError("first_ranks is empty")
        place, given = self._locate(locals() | {"first_ranks": first_ranks or []})
        return MoeBuffer(self._native.moe_buffer(given), name, place, self._native)

    def make_join_token(self, nodes: int) -> str:
        """For a buffer that spans `nodes`, from the client of rank 0. It serves one try."""
        return self._native.make_join_token(integer("nodes", nodes, 32))

    def destroy(self, name: str, *, force: bool = False) -> bool:
        """True if the buffer existed. One in use is refused, unless `force` fails its workers."""
        return self._native.destroy(_arguments.text("name", name), bool(force))

    def _locate(self, given: dict[str, Any]) -> tuple[_nodes.Place, dict[str, Any]]:
        """Settles the rank and the GPU of a join. The extension checks its other arguments."""
        place = _nodes.place_of(self._native, *(given[name] for name in _PLACING))
        if given["device"] is None and self.backend == "cuda":
            given = given | {"device": _frameworks.chosen_gpu()}
        return place, given | place._asdict()


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    namespace: str | None = None,
    wait: float | None = None,
) -> Client:
    """The defaults are COMMD_SOCKET and COMMD_NAMESPACE.

    This and each join wait for a daemon that is starting, and raise UnavailableError after `wait`
    seconds: by default COMMD_JOIN_TIMEOUT if that is set, or else 30. With 0 they try once.
    """
    path = os.fspath(socket) if isinstance(socket, os.PathLike) else socket
    return Client(_native.Client(path or "", namespace or "", wait))
