"""A dispatch of any number of tokens, with exact sizes or without."""

import contextlib
import itertools
from typing import Any

from commd._arguments import Layout
from commd.compat._channel import Channel, row_bytes
from commd.compat._reducer import PDL
from commd.compat.deep_ep._config import aligned
from commd.compat.deep_ep._joining import need_rows
from commd.compat.deep_ep._routes import Route, SplitRoute, Tokens, received_from
from commd.dispatched import HostCounts, RowCounts
from commd.errors import ConflictError, InvalidArgumentError, SpoiledError


class Dispatch:
    """One call, in the steps between which DeepEP's two interfaces choose. Hold the lock."""

    def __init__(
        self,
        channel: Channel,
        tokens: Tokens,
        experts: int,
        budget: int,
        layout: Layout = "flat",
        alignment: int = 1,
        zero_unused: bool = False,
    ) -> None:
        need_rows("x", tokens.x)
        need_rows("topk_idx", tokens.ids)
        self._channel, self._tokens, self._experts, self._budget = channel, tokens, experts, budget
        self._layout, self._alignment, self._zero_unused = layout, alignment, zero_unused
        self._top_k = tokens.ids.shape[-1]
        self._window = channel.most_tokens(self._top_k)
        self.counts: list[HostCounts] = []
        """For each window, if they were read."""

    def expert_rows(self) -> list[int]:
        return [sum(rows) for rows in zip(*(c.expert_rows for c in self.counts), strict=True)]

    def run_exact(self) -> tuple[Tokens, Route]:
        """Counts, waits for the counts, and dispatches."""
        self._need_no_capture()
        while not self.counts or max(self.counts[-1].rank_tokens) == self._window:
            self.counts.append(self._read(self._count(self._ids_of(len(self.counts)))))
        if len(self.counts) > 1:
            return self._run_windows()
        return self._run(self._tokens, max(*self.counts[0].rank_tokens, 1), self._exact_rows())

    def run_bounded(self, most: int, rows: int | None, counts: bool) -> tuple[Tokens, Route]:
        """Does not wait. `counts` keeps it in step with peers that call `run_exact`."""
        if self._tokens.ids.shape[0] > self._window:
            raise InvalidArgumentError(
                f"a dispatch that does not wait for its counts takes {self._window} tokens of top "
                f"{self._top_k}, not {self._tokens.ids.shape[0]}"
            )
        if counts:
            self._count(self._tokens.ids)
        return self._run(self._tokens, min(most, self._window), rows)

    def run_and_cut(self, most: int) -> tuple[Tokens, Route]:
        """Exact sizes from one operation, for outputs that are small at their largest."""
        self._need_no_capture()
        received, route = self.run_bounded(most, None, counts=False)
        self.counts.append(self._read(route.handle))
        rows = self._exact_rows()
        return received.cut(0, rows), Route(route.handle._with_rows(rows))

    def _need_no_capture(self) -> None:
        if self._channel.is_capturing():
            raise ConflictError(
                "a dispatch that gives exact sizes waits for the GPU, and so cannot be captured; "
                "pass num_worst_tokens, or do_cpu_sync=False"
            )

    def _ids_of(self, window: int) -> Any:
        ids, start = self._tokens.ids, window * self._window
        return ids if start == 0 and len(ids) <= self._window else ids[start : start + self._window]

    def _count(self, ids: Any) -> RowCounts:
        buffer = self._channel.fit(ids.shape[0], 0, 0, self._top_k)
        options = {"sm_budget": self._budget, "pdl": PDL, "_num_experts": self._experts}
        return buffer.count_rows(ids, max_tokens=self._window, **options)  # type: ignore[arg-type]

    def _read(self, counted: RowCounts) -> HostCounts:
        counts = counted.read()
        with contextlib.suppress(SpoiledError):  # It may tell of an earlier call.
            self._channel.buffer.check()
        if self._channel.masks_lost and counted.members.item() < 0:
            raise SpoiledError("a rank dropped out while the dispatch was counting")
        return counts

    def _exact_rows(self) -> int:
        if self._layout == "grouped":
            return sum(aligned(self.expert_rows(), self._alignment))
        return sum(sum(counts.rank_rows) for counts in self.counts)

    def _run(
        self, tokens: Tokens, most: int, rows: int | None, alignment: int | None = None
    ) -> tuple[Tokens, Route]:
        ranks = self._channel.buffer.world_size
        room = rows
        if room is None:
            per_token = (
                min(self._top_k, -(-self._experts // ranks)) if self._layout != "flat" else 1
            )
            room = ranks * most * per_token + self._experts * (self._alignment - 1)
        got = self._channel.fit(most, room, row_bytes(tokens.x), self._top_k)._dispatch(
            tokens.x,
            tokens.ids,
            tokens.weights,
            (self._layout, most, alignment or self._alignment, rows),
            sm_budget=self._budget,
            scales=tokens.scales,
            sources=self._zero_unused,
            pdl=PDL,
            num_experts=self._experts,
        )
        return received_from(got, self._zero_unused), Route(got.handle)

    def _run_windows(self) -> tuple[Tokens, Route]:
        step, is_flat = self._window, self._layout == "flat"
        for name, tensor in zip(Tokens._fields, self._tokens, strict=True):
            if tensor is not None and len(tensor) != len(self._tokens.ids):
                raise InvalidArgumentError(f"{name} and topk_idx differ in their tokens")
        # Rows are in groups, of which the flat layout has one, and then by source.
        sizes = [[sum(c.rank_rows)] if is_flat else c.expert_rows for c in self.counts]
        runs = [
            self._run(self._tokens.cut(number * step, (number + 1) * step), step, sum(groups), 1)
            for number, groups in enumerate(sizes)
        ]
        windows = [route for _, route in runs]
        places = self._find_places(windows, sizes, 1 if is_flat else self._alignment)
        route = SplitRoute(self._channel.library.module, windows, places, self._exact_rows())
        return route.merge([received for received, _ in runs]), route

    def _find_places(self, windows: list[Route], sizes: list[list[int]], step: int) -> list[Any]:
        library, buffer = self._channel.library, self._channel.buffer

        def numbers(values: Any) -> Any:
            return library.tensor(values, "int64", buffer.device)

        keys = []
        for number, (window, groups) in enumerate(zip(windows, sizes, strict=True)):
            sources = window.handle._sources().to(library.dtype("int64"))
            group = numbers(range(len(groups))).repeat_interleave(numbers(groups))
            run = (group * buffer.world_size + sources // self._window) * len(windows) + number
            keys.append(run * self._window + sources % self._window)
        totals = [sum(rows) for rows in zip(*sizes, strict=True)]
        padding = (room - rows for room, rows in zip(aligned(totals, step), totals, strict=True))
        shifts = numbers([0, *itertools.accumulate(padding)][:-1]).repeat_interleave(
            numbers(totals)
        )
        ranking = library.module.concat(keys).argsort().argsort()
        places = ranking + shifts[ranking]
        ends = [0, *itertools.accumulate(map(sum, sizes))]
        return [places[start:stop] for start, stop in itertools.pairwise(ends)]
