"""Expert weights that other ranks can borrow."""

import math
from collections.abc import Sequence
from typing import Any

from commd import _frameworks, _native
from commd._arguments import integer, integers
from commd._frameworks import FrameworkName
from commd.elastic import ElasticBuffer
from commd.errors import InvalidArgumentError
from commd.routing import experts_by_rank


class ExpertWeights:
    """One tensor of every expert, in the ranks' arenas. Made by `MoeBuffer.expert_weights`."""

    def __init__(
        self,
        buffer: ElasticBuffer,
        shape: Sequence[int],
        dtype: object,
        slots: "int | ExpertWeights",
        framework: FrameworkName | None,
    ) -> None:
        self._buffer, self._library = buffer, _frameworks.named(framework)
        self._shape = integers("shape", shape)
        self._by_rank = experts_by_rank(buffer.num_experts, buffer.world_size)
        # As large on every rank, so that what follows it has the same place too.
        self._all = buffer.empty([len(self._by_rank[0]), *self._shape], dtype, framework=framework)
        self.local = self._all[: len(self._by_rank[buffer.rank])]
        """This rank's experts, to be filled."""
        if not isinstance(slots, ExpertWeights):
            shape = [integer("slots", slots), *self._shape]
            self.slots: Any = buffer.empty(shape, dtype, framework=framework)
            """The borrowed experts of the last prefetch."""
        elif (slots._shape, slots.slots.dtype) == (self._shape, self._all.dtype):
            self.slots = slots.slots
        else:
            raise InvalidArgumentError("only weights of one shape and dtype can share their slots")
        self._views = {buffer.rank: self.local}

    def of_rank(self, rank: int) -> Any:
        """That rank's `local`, read over the link. It is NaN while that rank is no member."""
        if integer("rank", rank, 32) not in self._views:
            native, shape = self._buffer._native, list(self._all.shape)
            view = self._library.wrap(
                lambda carrier: native.view_peer(rank, self._all, shape, carrier), self._all.dtype
            )
            self._views[rank] = view[: len(self._by_rank[rank])]
        return self._views[rank]

    def of_group(self, group: int) -> Any:
        """The weights for one of a plan's groups: an expert's, wherever it is, or a slot's."""
        experts = self._by_rank[-1].stop
        if not 0 <= integer("group", group) < experts + self.slots.shape[0]:
            raise InvalidArgumentError(
                f"group {group} is not one of {experts} experts and {self.slots.shape[0]} slots"
            )
        if group >= experts:
            return self.slots[group - experts]
        rank = next(rank for rank, own in enumerate(self._by_rank) if group in own)
        return self.of_rank(rank)[group - self._by_rank[rank].start]

    def addresses(self) -> Any:
        """Each group's, in an int64 tensor for a grouped GEMM. They hold as long as this object."""
        groups = range(self._by_rank[-1].stop + self.slots.shape[0])
        places = [_native.address_of(self.of_group(group)) for group in groups]
        return self._library.tensor(places, "int64", self._buffer.device)

    def _as_rows(self) -> tuple[Any, Any]:
        """The experts and the slots, with a row for each."""
        width = math.prod(self._shape)
        return self._all.reshape([len(self._all), width]), self.slots.reshape(
            [len(self.slots), width]
        )
