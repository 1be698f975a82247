"""What MoE calls give back. Every count is an int32 tensor on the buffer's device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from commd import _frameworks, _native
from commd._arguments import Layout


class TokenCounts(NamedTuple):
    """What this rank would send. A token counts once for a rank or an expert."""

    per_rank: Any
    per_expert: Any
    in_rank: Any
    """[tokens, world_size], bool."""


class HostCounts(NamedTuple):
    """A `RowCounts` as numbers."""

    rows: int
    rank_rows: list[int]
    expert_rows: list[int]
    expert_offsets: list[int]
    rank_tokens: list[int]


class RowCounts:
    """What this rank receives."""

    def __init__(self, buffer: _native.Buffer, native: _native.MoeHandle, words: Any) -> None:
        self._buffer = buffer
        self._native = native
        self._words = words

    @property
    def rows(self) -> Any:
        """One number: the rows in use, with any padding between them."""
        return self._words[self._native.rows]

    @property
    def rank_rows(self) -> Any:
        """The tokens from each rank."""
        return self._words[self._native.rank_rows]

    @property
    def rank_tokens(self) -> Any:
        """The tokens that each rank had, for anyone."""
        return self._words[self._native.rank_tokens]

    @property
    def expert_rows(self) -> Any:
        """The tokens for each of this rank's experts. After a balanced dispatch, see its plan."""
        return self._words[self._native.expert_rows]

    @property
    def expert_offsets(self) -> Any:
        """Where each of those experts' rows would start, aligned, and then where the last ends."""
        return self._words[self._native.expert_offsets]

    @property
    def members(self) -> Any:
        """One number: the ranks that took part, a bit each. It is negative if it was spoiled."""
        return self._words[self._native.members]

    def read(self) -> HostCounts:
        """Waits for the current stream, and brings the counts to the host in one copy."""
        native = self._native
        words = self._words[: native.expert_offsets.stop]
        numbers = _frameworks.of("the handle", words).to_list(words, self._buffer)
        rows, *others = [numbers[getattr(native, field)] for field in HostCounts._fields]
        return HostCounts(rows[0], *others)

    def _exact_rows(self) -> int | None:
        """None if a mask spoiled the count. Its dispatch may then be whole, and needs room."""
        rows, members = self._native.rows, self._native.members
        words = self._words[: members.stop]
        head = _frameworks.of("the handle", words).to_list(words, self._buffer)
        return head[rows.start] if head[members.start] >= 0 else None


class Handle(RowCounts):
    """A dispatch's routing, for its combine or for another dispatch. Any number may be in use."""

    _overwritten = False
    _plan: "Plan | None" = None

    def __init__(
        self,
        buffer: _native.Buffer,
        native: _native.MoeHandle,
        words: Any,
        id_dtype: Any,
        row_shape: tuple[int, ...],
    ) -> None:
        self._buffer, self._native, self._words = buffer, native, words
        self._id_dtype, self._row_shape = id_dtype, row_shape

    @property
    def layout(self) -> Layout:
        return cast(Layout, self._native.arrangement.layout)

    @property
    def max_tokens(self) -> int:
        return self._native.arrangement.max_tokens

    def _own_ids(self) -> Any:
        """A copy of the ids that this rank sent, after any placement."""
        first, shape = self._native.first_own_id, [self._native.tokens, self._native.top_k]
        return (
            self._words[first : first + math.prod(shape)].reshape(shape).clone().to(self._id_dtype)
        )

    def _sources(self) -> Any:
        """Works out what `sources=True` would have given, with several PyTorch or Paddle calls."""
        return by_row(*self._choice_rows(), math.prod(self._row_shape)).reshape(self._row_shape)

    def _choice_rows(self) -> tuple[Any, Any]:
        """Each source rank * max_tokens + token, and the row here of each of its choices, or -1."""
        first, repeated = self._native.first_choice_row, _native.repeated_row
        words, top_k = self._words, self._native.top_k
        count = self._native.world_size * self.max_tokens
        entries = words.new_ones([count]).cumsum(0, dtype=words.dtype) - 1
        was_sent = entries[: self.max_tokens][None] < self.rank_tokens[:, None]
        rows = words[first : first + count * top_k].reshape([count, top_k])
        return entries, (rows % repeated).masked_fill(
            ~(was_sent.reshape([-1, 1]) & (rows >= 0)), -1
        )

    def _with_rows(self, rows: int) -> "Handle":
        """For outputs that have been cut to the rows in use."""
        return Handle(
            self._buffer, self._native.with_rows(rows), self._words, self._id_dtype, (rows,)
        )

    def _arrangement(self) -> dict[str, Any]:
        native = self._native.arrangement
        sizes = {"max_tokens": self.max_tokens, "alignment": native.alignment, "rows": native.rows}
        return {"layout": self.layout, **sizes}


def by_row(values: Any, choice_rows: Any, count: int) -> Any:
    """Puts each token's value at the rows of its choices, and -1 at all others."""
    placed = values.new_full([count + 1], -1)  # The last takes what has no row.
    places = choice_rows.masked_fill(choice_rows < 0, count)
    placed[places] = values[:, None].expand(choice_rows.shape)
    return placed[:count]


class Plan(Handle):
    """Made by `MoeBuffer.balance`. A dispatch that has it as `handle` carries it out.

    There is a group of rows for each of the buffer's experts, and then for each slot. Most are
    empty. A borrowed expert that has a slot has its rows there.
    """

    def __init__(
        self,
        buffer: _native.Buffer,
        native: _native.MoeHandle,
        words: Any,
        id_dtype: Any,
        groups: Any,
        slot_experts: Any,
    ) -> None:
        super().__init__(buffer, native, words, id_dtype, (native.arrangement.rows,))
        self.cu_seqlens = groups[0]
        """Where each group ends, with its padding, and so where the next begins."""
        self.group_rows = groups[1]
        """Without the padding."""
        self.slot_experts = slot_experts
        """The expert in each slot, or -1."""


@dataclass
class Dispatched:
    """Each tensor starts with the layout's dimensions: [rows] for "flat", "grouped" and "balanced",
    [local experts, world_size * max_tokens] for "batched", and [world_size, max_tokens] for
    "rank_major".

    Rows that are not in use have ids of -1, weights of 0 and sources of -1. The rest is undefined.
    """

    x: Any
    scales: Any
    extras: list[Any]
    topk_idx: Any
    """For "flat", this rank's experts from 0, and -1 for others. For "rank_major", all experts."""
    topk_weights: Any
    """Like `topk_idx`; for "batched" and "grouped", one for each row."""
    sources: Any
    """Each row's source rank * max_tokens + its token there."""
    handle: Handle
    """Also has the counts."""
    hook: Callable[[], None] | None = None
    _column_major_scales: bool = False
    _in_arena: bool = False

    @property
    def plan(self) -> Plan | None:
        """That of a balanced dispatch, which says whose the rows are."""
        return self.handle._plan

    def _zero_unused(self, *tensors: Any) -> None:
        """Needs `sources`."""
        unused = (self.sources < 0)[..., None]
        for tensor in tensors:
            if tensor is not None and tensor.shape[0] > 0:
                tensor.view(_frameworks.of("x", tensor).dtype("uint8")).masked_fill_(unused, 0)
