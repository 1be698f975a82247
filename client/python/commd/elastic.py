"""Ranks that come and go, and the tables that send tokens round those that have gone."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from commd import _frameworks, _native
from commd._arguments import integer, integers, real
from commd._frameworks import FrameworkName
from commd.buffer import Buffer
from commd.errors import InvalidArgumentError
from commd.routing import experts_by_rank


class Members(NamedTuple):
    version: int
    """It rises with each change, and is 0 unless the buffer is elastic."""
    ranks: list[int]
    waiting: list[int]
    """Those for which a worker waits to be let in."""


class ElasticBuffer(Buffer):
    """The part of `MoeBuffer` that is about who is in it."""

    _native: _native.MoeBuffer

    @property
    def num_experts(self) -> int:
        """Over all ranks, members or not."""
        return self._native.spec().num_experts

    @property
    def members(self) -> Members:
        """Ranks may see a change at different moments, though all take it up at one operation."""
        return Members(*self._native.members())

    def change_members(
        self, *, add: Iterable[int] = (), remove: Iterable[int] = (), timeout: float | None = None
    ) -> None:
        """Adds and removes ranks. Every member calls it, between the same two steps.

        It also clears any fault. Graphs stay valid; handles do not. If it raises, nothing has
        changed.

        Args:
            add: Ranks to let in. It waits for a worker to join as each.
            remove: Ranks to drop. They can then only close the buffer.
            timeout: Seconds to wait. By default `join_timeout`.

        Raises:
            DeadlineError: A member or a newcomer did not come in time.
        """
        self._native.change_members(
            integers("add", add, 32),
            integers("remove", remove, 32),
            None if timeout is None else real("timeout", timeout),
        )

    def readmit(self, wait: float = 30) -> None:
        """Every rank that is alive calls it, masked or not, between the same two steps.

        It first waits for this process's GPU work. Masked ranks that call within `wait` seconds are
        members again. Graphs stay valid; handles do not, and a masked rank's arena tensors lose
        their values. It waits for no rank that has died. One that comes too late raises
        DeadlineError, and all may try again.
        """
        self._native.readmit(real("wait", wait))

    def mask(self, ranks: Iterable[int]) -> None:
        """Any one rank drops `ranks` at once, itself too if it likes. That may spoil a step.

        Raises InvalidArgumentError if no member would be left.
        """
        self._native.mask(integers("ranks", ranks, 32))

    def read_mask(self, out: Any) -> Any:
        """Returns `out`, an int32 [world_size], with 1 for each non-member, on the stream."""
        self._native.read_mask(out, self._stream("out", out))
        return out

    def expert_tables(
        self,
        replicas: Sequence[Sequence[int]],
        *,
        most_replicas: int | None = None,
        framework: FrameworkName | None = None,
    ) -> "ExpertTables":
        """Returns tables that send each of the model's experts to one of its copies.

        Args:
            replicas: For each of the model's experts, the buffer's experts that hold its weights.
            most_replicas: The most that a later `replace` may give one. By default, the most now.
            framework: As in `empty`.
        """
        return ExpertTables(self, _lists(replicas), most_replicas, framework)


class ExpertTables:
    """Tensors on the device that keep their addresses, so a captured graph follows them."""

    def __init__(
        self,
        buffer: ElasticBuffer,
        replicas: list[list[int]],
        most_replicas: int | None,
        framework: FrameworkName | None,
    ) -> None:
        library, count = _frameworks.named(framework), len(replicas)
        width = max(map(len, replicas), default=0) if most_replicas is None else most_replicas
        if not 0 < integer("most_replicas", width) <= buffer.num_experts:
            raise InvalidArgumentError(
                f"experts have 1 to {buffer.num_experts} replicas, not {width}"
            )

        def table(size: int) -> Any:
            return library.tensor([-1] * size, "int32", buffer.device)

        self.placement = table(count)
        """For `dispatch`: one replica of each expert, and a different one on different ranks."""
        self.replicas = table(count * width).reshape([count, width])
        self.replica_counts = table(count)
        """These two are for the routers."""
        self._buffer = buffer
        self.replace(replicas)

    def replace(self, replicas: Sequence[Sequence[int]]) -> None:
        """Rewrites the tables on the current stream. `replicas` is as in `expert_tables`.

        If a replica is on no member, it raises and changes nothing. An expert whose only replica is
        -1 gets no tokens.
        """
        wanted = _lists(replicas)
        self._write(wanted)
        self._wanted = wanted

    def follow_members(self, *, drop: bool = False) -> list[int]:
        """Uses those of the last given replicas that are on members now.

        Returns the experts that have none there. Those are an error, unless `drop`.
        """
        buffer = self._buffer
        by_rank = experts_by_rank(buffer.num_experts, buffer.world_size)
        present = {-1}.union(*(by_rank[rank] for rank in buffer.members.ranks))
        left = [[place for place in places if place in present] for places in self._wanted]
        lost = [expert for expert, places in enumerate(left) if not places]
        if lost and not drop:
            raise InvalidArgumentError(
                f'buffer "{buffer.name}": experts {lost} are missing, with no replica on a member'
            )
        self._write([places or [-1] for places in left])
        return lost

    def _write(self, replicas: list[list[int]]) -> None:
        stream = self._buffer._stream("placement", self.placement)
        self._buffer._native.replace_tables(
            self.placement, self.replicas, self.replica_counts, replicas, stream
        )


def _lists(replicas: object) -> list[list[int]]:
    if not isinstance(replicas, Iterable):
        raise InvalidArgumentError(f"replicas {replicas!r} is not a list of lists")
    return [integers("an expert's replicas", places, 32) for places in replicas]
