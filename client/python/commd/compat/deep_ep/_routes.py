"""Where a dispatch sent its tokens, for the combine and for later dispatches by the same way.

An operation takes only so many from each rank. A larger call is an operation for each window of
tokens, whose rows are then merged.
"""

import itertools
from typing import Any, NamedTuple

from commd.compat._channel import Channel, row_bytes
from commd.compat._reducer import PDL
from commd.compat.deep_ep._joining import need_rows
from commd.dispatched import Dispatched, Handle
from commd.errors import InvalidArgumentError


class Tokens(NamedTuple):
    """What a rank sends, or has received. All but `x` may be None."""

    x: Any
    scales: Any
    ids: Any
    weights: Any

    def cut(self, start: int, stop: int) -> "Tokens":
        return Tokens(*(None if tensor is None else tensor[start:stop] for tensor in self))

    def payload(self) -> Any:
        return self.x if self.scales is None else (self.x, self.scales)


class Route:
    """Where the tokens of one operation went. It refers to no buffer."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.words = handle._words
        self.rows = handle._row_shape[0]
        self.top_k: int = handle._native.top_k

    def rank_rows(self) -> Any:
        return self.handle.rank_rows

    def expert_rows(self) -> Any:
        return self.handle.expert_rows

    def expert_offsets(self) -> Any:
        """None if they would have to be worked out."""
        return self.handle.expert_offsets

    def own_ids(self) -> Any:
        return self.handle._own_ids()

    def choices(self) -> tuple[Any, Any, Any]:
        """Source ranks and tokens, in order, and the row here of each of their choices, or -1."""
        entries, rows = self.handle._choice_rows()
        return entries // self.handle.max_tokens, entries % self.handle.max_tokens, rows

    def send(self, channel: Channel, tokens: Tokens, budget: int, zero_unused: bool) -> Tokens:
        got = self._fit(channel, tokens.x).dispatch(
            tokens.x,
            None,
            tokens.weights,
            handle=self.handle,
            scales=tokens.scales,
            sources=zero_unused,
            sm_budget=budget,
            pdl=PDL,
        )
        return received_from(got, zero_unused)

    def combine(self, channel: Channel, x: Any, bias: Any, budget: int) -> Any:
        return self._fit(channel, x).combine(x, self.handle, bias=bias, sm_budget=budget, pdl=PDL)

    def record_stream(self, stream: Any) -> None:
        self.words.record_stream(stream)

    def _fit(self, channel: Channel, x: Any) -> Any:
        need_rows("x", x)
        return channel.fit(self.handle.max_tokens, self.rows, row_bytes(x), self.top_k)


class SplitRoute(Route):
    """The same for several windows. `places` has, for each, where its rows are among all."""

    def __init__(self, module: Any, windows: list[Route], places: list[Any], rows: int) -> None:
        self._module, self._windows, self._places = module, windows, places
        self.words, self.rows, self.top_k = windows[0].words, rows, windows[0].top_k
        sizes = (window.handle._native.tokens for window in windows)
        self._spans = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))

    def rank_rows(self) -> Any:
        return sum(window.rank_rows() for window in self._windows)

    def expert_rows(self) -> Any:
        return sum(window.expert_rows() for window in self._windows)

    def expert_offsets(self) -> Any:
        return None

    def own_ids(self) -> Any:
        return self._module.concat([window.own_ids() for window in self._windows])

    def choices(self) -> tuple[Any, Any, Any]:
        step, parts = self._windows[0].handle.max_tokens, []
        for number, (window, places) in enumerate(zip(self._windows, self._places, strict=True)):
            ranks, tokens, rows = window.choices()
            ends_with_none = self._module.concat([places, places.new_full([1], -1)])
            parts.append((ranks, tokens + number * step, ends_with_none[rows].to(rows.dtype)))
        ranks, tokens, rows = (self._module.concat(list(part)) for part in zip(*parts, strict=True))
        order = (ranks * (len(parts) * step) + tokens).argsort()
        return ranks[order], tokens[order], rows[order]

    def send(self, channel: Channel, tokens: Tokens, budget: int, zero_unused: bool) -> Tokens:
        self._need("x", tokens.x, self._spans[-1][1])
        pairs = zip(self._windows, self._spans, strict=True)
        return self.merge([w.send(channel, tokens.cut(*span), budget, False) for w, span in pairs])

    def combine(self, channel: Channel, x: Any, bias: Any, budget: int) -> Any:
        self._need("x", x, self.rows)
        biases = [b for b in (bias if isinstance(bias, tuple | list) else [bias]) if b is not None]
        for tensor in biases:
            self._need("bias", tensor, self._spans[-1][1])
        parts = zip(self._windows, self._places, self._spans, strict=True)
        return self._module.concat(
            [
                window.combine(channel, x[places], [b[start:stop] for b in biases], budget)
                for window, places, (start, stop) in parts
            ]
        )

    def merge(self, parts: list[Tokens]) -> Tokens:
        return Tokens(*(self._merge(list(tensors)) for tensors in zip(*parts, strict=True)))

    def record_stream(self, stream: Any) -> None:
        for item in self._windows + self._places:
            item.record_stream(stream)

    def _merge(self, tensors: list[Any]) -> Any:
        if tensors[0] is None:
            return None
        whole = tensors[0].new_zeros([self.rows, *tensors[0].shape[1:]])
        # PyTorch cannot index every 8-bit float.
        carrier = self._module.uint8 if whole.element_size() == 1 else whole.dtype
        for tensor, places in zip(tensors, self._places, strict=True):
            if places.shape[0]:
                whole.view(carrier)[places] = tensor.view(carrier)
        return whole

    @staticmethod
    def _need(name: str, tensor: Any, rows: int) -> None:
        need_rows(name, tensor)
        if tensor.shape[0] != rows:
            raise InvalidArgumentError(f"{name} has {tensor.shape[0]} rows, not {rows}")


def received_from(got: Dispatched, zero_unused: bool) -> Tokens:
    if zero_unused:
        got._zero_unused(got.x, got.scales)
    return Tokens(got.x, got.scales, got.topk_idx, got.topk_weights)
