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
    """A daemon's address, made by `connect`. Buffers do not depend on the client that made them.

    Attributes:
        backend: Where the daemon's buffers are: "cuda", or "host" for CPU memory.
        socket: The path of the daemon's socket.
        namespace: Keeps this client's buffer names apart from those of other namespaces.
    """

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
        """Creates or joins a buffer for sums, gathers and scatters, and waits for all of its ranks.

        A worker that replaces a lost one makes the same call, and waits for the survivors' `reset`.

        Args:
            name: Up to 128 letters, digits, dots, dashes and underscores; the same on all ranks.
            rank: This worker's place, from 0.
            world_size: How many ranks there are: at most 16 on a node.
            group: A PyTorch, Paddle or MPI group, in place of `rank` and `world_size`. It may span
                nodes, and only its own ranks can join.
            job: Without a `group`, only workers of the same job join or replace each other. By
                default COMMD_JOB, or what the launcher's variables say.
            max_tokens: With `hidden`, it sizes the memory. A call may have more tokens.
            hidden: The usual row length. A call may have any up to 32768.
            dtype: "bfloat16", "float16" or "float32", or a framework's dtype.
            arena_bytes: Room for `empty`. By default, four tensors and a weight.
            one_shot_max_bytes: Inputs up to this size use the one-shot algorithm.
                `commctl bench --cutoff` measures it.
            any_dtype: Lets calls have any of the three dtypes.
            multicast: Under daemon launch, two-shot uses NVLink multicast if it can.
            nodes: How many daemons the ranks are spread over, if there is no `group`.
            join_token: From `make_join_token`, if `nodes` is above 1.
            peer_access: If False, NCCL carries the traffic within a node too.
            allowed_uids: Other users who may see, join and change the buffer.
            device: A CUDA ordinal, by default the current one. In a process that has chosen none, a
                node's ranks take the GPUs in turn.
            launch: Who launches the kernels: this process ("inline") or the "daemon". By default
                COMMD_LAUNCH, or "auto".
            timeout: Seconds that an operation may wait. By default COMMD_TIMEOUT, or 600.
            join_timeout: Seconds to wait for all ranks. By default COMMD_JOIN_TIMEOUT, or 600.
            on_fault: Whether a fault makes the next call "raise", or makes the process "exit". By
                default COMMD_ON_FAULT, or "raise".

        Raises:
            InvalidArgumentError: An argument is out of range.
            MismatchError: The ranks gave different sizes or options.
            ConflictError: The rank is taken, or another job has the name.
            DeadlineError: A rank did not join in time.
            OutOfMemoryError: The GPU is full, or one of the daemon's limits is reached.
            PermissionDeniedError: The name or the GPU is another user's.
            UnavailableError: No daemon answers.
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
        _shrinks: bool = False,
    ) -> MoeBuffer:
        """Creates or joins a buffer for MoE dispatch and combine, and waits for all of its ranks.

        The errors, and the arguments that are not listed, are those of `all_reduce_buffer`.

        Args:
            max_tokens: The most that one rank dispatches in a call.
            num_experts: Over all ranks, up to 2048. Each rank has consecutive ones.
            top_k: With `hidden` and `dtype`, it sizes the memory. A call may differ if it fits.
            role: Sizes the memory for "prefill", for "decode" or for both ("mixed").
            elastic: Ranks may come and go, and `world_size` is only the most that it can have.
            first_ranks: Makes it elastic, with these as its first members. Any other rank waits
                here until the members call `change_members`.
            mask_lost: Makes it elastic, and goes on without a rank that dies, closes or misses the
                deadline.
            shared_arenas: Lets `ExpertWeights.of_rank` work under daemon launch.
            arena_bytes: Room for `empty`. By default, a "flat" dispatch's outputs and its combine's
                input.
        """
        if first_ranks is not None:
            first_ranks, elastic = _arguments.integers("first_ranks", first_ranks, 32), True
            if not first_ranks:
                raise InvalidArgumentError("first_ranks is empty")
        place, given = self._locate(locals() | {"first_ranks": first_ranks or []})
        return MoeBuffer(self._native.moe_buffer(given), name, place, self._native)

    def make_join_token(self, nodes: int) -> str:
        """Returns the text by which the `nodes` daemons of one buffer find each other.

        Ask the daemon of rank 0, and pass it to every rank. It serves one join or reset, within 10
        minutes.

        Raises:
            UnavailableError: The daemon has no NCCL.
            OutOfMemoryError: This user has 16 unused tokens.
        """
        return self._native.make_join_token(integer("nodes", nodes, 32))

    def destroy(self, name: str, *, force: bool = False) -> bool:
        """Frees the buffer `name`, and returns whether it existed.

        Raises:
            ConflictError: It has workers. `force` destroys it anyway, and their calls then fail.
        """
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
    """Returns a client of the daemon on this node.

    Args:
        socket: The daemon's socket. By default COMMD_SOCKET, or /run/commd/commd.sock.
        namespace: For the client's buffer names. By default COMMD_NAMESPACE, or "default".
        wait: Seconds to wait for a daemon that is starting, here and at each join. By default
            COMMD_JOIN_TIMEOUT, or 30. With 0, it tries once.

    Raises:
        UnavailableError: No daemon answered in that time.
        PermissionDeniedError: This user may not use the socket.
    """
    path = os.fspath(socket) if isinstance(socket, os.PathLike) else socket
    return Client(_native.Client(path or "", namespace or "", wait))
