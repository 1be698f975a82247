"""A dispatch of any number of tokens, with exact sizes or without."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from commd._arguments import Layout
from commd.compat._channel import Channel, row_bytes
from commd.compat._reducer import PDL
from commd.compat.deep_ep._config import aligned
from commd.compat.deep_ep._joining import need_rows
from commd.compat.deep_ep._routes import Route, SplitRoute, Tokens, received_from
from commd.dispatched import HostCounts, RowCounts
from commd.errors import ConflictError, InvalidArgumentError, SpoiledError
from commd.moe_buffer import Arranged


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
        """Waits for the counts, so that the outputs have just the rows in use."""
        self._need_no_capture()
        runs = [self._run_window(0)]
        while self._is_full(self.counts[-1]):
            runs.append(self._run_window(len(runs)))
        return runs[0] if len(runs) == 1 else self._merge(runs)

    def run_bounded(self, most: int, rows: int | None, counts: bool) -> tuple[Tokens, Route]:
        """Does not wait. `counts` keeps it in step with peers that call `run_exact`."""
        if self._tokens.ids.shape[0] > self._window:
            raise InvalidArgumentError(
                f"a dispatch that does not wait for its counts takes {self._window} tokens of top "
                f"{self._top_k}, not {self._tokens.ids.shape[0]}"
            )
        channel, tokens, most = self._channel, self._tokens, min(most, self._window)
        if counts and not channel.counts_within_dispatch:
            channel.fit(tokens.ids.shape[0], 0, 0, self._top_k).count_rows(
                tokens.ids,
                max_tokens=self._window,
                sm_budget=self._budget,
                pdl=PDL,
                _num_experts=self._experts,
            )
        channel.fit(
            most, self._most_rows(most) if rows is None else rows, row_bytes(tokens.x), self._top_k
        )
        return self._run(tokens, most, rows)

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

    def _most_rows(self, tokens: int) -> int:
        ranks = self._channel.buffer.world_size
        each = 1 if self._layout == "flat" else min(self._top_k, -(-self._experts // ranks))
        return ranks * tokens * each + self._experts * (self._alignment - 1)

    def _is_full(self, counts: HostCounts) -> bool:
        """Whether some rank may have more tokens after that window."""
        return max(counts.rank_tokens) == self._window

    def _run_window(self, number: int) -> tuple[Tokens, Route]:
        tokens, step = self._tokens, self._window
        if number > 0 or tokens.ids.shape[0] > step:
            for name, tensor in zip(Tokens._fields, tokens, strict=True):
                if tensor is not None and len(tensor) != len(tokens.ids):
                    raise InvalidArgumentError(f"{name} and topk_idx differ in their tokens")
            tokens = tokens.cut(number * step, (number + 1) * step)

        def arrange(counted: RowCounts) -> Arranged:
            self.counts.append(counts := self._read(counted))
            if number > 0 or self._is_full(counts):
                most, alignment, rows = step, 1, sum(self._groups(counts))
            else:
                most, alignment, rows = max(*counts.rank_tokens, 1), self._alignment, counts.rows
            self._channel.fit(most, rows, row_bytes(tokens.x), self._top_k)
            return self._layout, most, alignment, rows

        self._channel.fit(tokens.ids.shape[0], 0, 0, self._top_k)
        return self._run(tokens, step, None, arrange)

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

    def _groups(self, counts: HostCounts) -> list[int]:
        """Rows are in groups, of which the flat layout has one, and then by source."""
        return [sum(counts.rank_rows)] if self._layout == "flat" else counts.expert_rows

    def _run(
        self,
        tokens: Tokens,
        most: int,
        rows: int | None,
        arrange: Callable[[RowCounts], Arranged] | None = None,
    ) -> tuple[Tokens, Route]:
        got = self._channel.buffer._dispatch(
            tokens.x,
            tokens.ids,
            tokens.weights,
            (self._layout, most, self._alignment, rows),
            sm_budget=self._budget,
            scales=tokens.scales,
            sources=self._zero_unused,
            pdl=PDL,
            num_experts=self._experts,
            arrange=arrange,
        )
        return received_from(got, self._zero_unused), Route(got.handle)

    def _merge(self, runs: list[tuple[Tokens, Route]]) -> tuple[Tokens, Route]:
        sizes = [self._groups(counts) for counts in self.counts]
        windows = [route for _, route in runs]
        places = self._find_places(windows, sizes, 1 if self._layout == "flat" else self._alignment)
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
