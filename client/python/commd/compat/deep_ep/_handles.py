"""DeepEP's first handles are tuples of tensors. These make each tensor only if it is read."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from commd import _frameworks
from commd.compat.deep_ep._routes import Route
from commd.dispatched import by_row
from commd.errors import InvalidArgumentError


class LazyHandle(Sequence[Any]):
    event: Any = None

    def __init__(self, route: Route, hook: Callable[[], None] | None = None) -> None:
        self.route, self.hook = route, hook

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[place] for place in range(len(self))[index])
        place = range(len(self))[index]
        if self.hook is not None:
            self.hook()
        if self.event is not None:
            self.event.current_stream_wait()
        item = self._item(place)
        if place == 0:
            item.commd_handle = self  # So that a tuple which is made of the items serves too.
        return item

    def record_stream(self, stream: Any) -> None:
        self.route.record_stream(stream)

    @abstractmethod
    def _item(self, place: int) -> Any: ...


class FlatHandle(LazyHandle):
    rank: int
    is_token_in_rank: Any

    def __len__(self) -> int:
        return 6

    def _item(self, place: int) -> Any:
        if place == 0:
            rows = self.route.rank_rows()
            matrix = rows.new_zeros([rows.shape[0], rows.shape[0]])
            matrix[:, self.rank] = rows.cumsum(0, dtype=rows.dtype)
            return matrix
        if place == 3:
            _, tokens, rows = self.route.choices()
            return by_row(tokens, rows, self.route.rows)
        return self.is_token_in_rank if place == 4 else None


class BatchedHandle(LazyHandle):
    hidden: int
    dtype: Any
    sizes: tuple[int, ...]
    """The tuple's numbers."""

    def __len__(self) -> int:
        return 2 + len(self.sizes)

    def _item(self, place: int) -> Any:
        if place > 1:
            return self.sizes[place - 2]
        sources, most = self.route.handle._sources(), self.route.handle.max_tokens
        if place == 0:
            return sources % most
        ends = range(0, sources.shape[-1] + 1, most)
        edges = [((sources >= 0) & (sources < end)).sum(-1) for end in ends]
        stacked = _frameworks.of("the handle", sources).module.stack(edges, -1)
        return stacked[:, :-1] * (1 << 32) + (stacked[:, 1:] - stacked[:, :-1])


def find_handle(handle: Any, kind: type[LazyHandle]) -> Any:
    if isinstance(handle, tuple | list) and handle:
        handle = getattr(handle[0], "commd_handle", handle)
    if not isinstance(handle, kind):
        source = "dispatch" if kind is FlatHandle else "low_latency_dispatch"
        raise InvalidArgumentError(f"handle is not one that commd's {source} returned")
    return handle
