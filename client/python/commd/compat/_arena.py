"""Tensors that a drop-in hands out from its arena, where peers can reach them directly."""

import math
from collections.abc import Sequence
from typing import Any

from commd._frameworks import item_bytes
from commd._outputs import Sizes
from commd.compat._channel import Channel
from commd.compat._fallback import describe_bytes, log
from commd.compat._settings import MIB
from commd.errors import Error

ALIGNMENT = 256
# Calls that are larger than this are mostly too large to be pushed.
_MOST_BYTES = 1024 * MIB
_MOST_SHAPES = 2


def aligned_bytes(shape: Sequence[int], dtype: object) -> int:
    return -(-math.prod(shape) * item_bytes(dtype) // ALIGNMENT) * ALIGNMENT


class _Group:
    def __init__(self, channel: Channel, sizes: tuple[Sizes, ...]) -> None:
        library = channel.library
        with library.inference_mode(False):
            self.tensors = [library.in_arena(channel.buffer._native, *each) for each in sizes]
        self.is_captured = False
        self._counters: list[Any] = [library.user_counter(tensor) for tensor in self.tensors]
        self._idle = [count() for count in self._counters]

    def is_free(self) -> bool:
        return [count() for count in self._counters] == self._idle


class TensorRing:
    """Gives out each of `turns` groups of tensors in turn, and grows the arena for them.

    A captured graph may use them at any time, so they are never freed.
    """

    def __init__(self, channel: Channel, turns: int) -> None:
        self._channel, self._turns, self._turn = channel, turns, 0
        self._rings: dict[tuple[Sizes, ...], list[_Group]] = {}
        like = channel.library.tensor([], "int32", channel.buffer.device)
        self._may_grow = channel.shares_arenas and channel.library.user_counter(like) is not None

    def take(self, *sizes: Sizes) -> list[Any] | None:
        """None if there is no room, or if the caller or a graph has those whose turn it is."""
        ring, captures = self._rings.get(sizes), self._channel.is_capturing()
        if ring is None:
            if not self._may_grow or captures:
                return None
            ring = self._rings[sizes] = self._make(sizes)
            self._may_grow &= sum(map(bool, self._rings.values())) < _MOST_SHAPES
        self._turn = (self._turn + 1) % self._turns
        group = ring[self._turn] if ring else None
        if group is None or not group.is_free() or (group.is_captured and not captures):
            return None
        group.is_captured = captures
        return [tensor.detach() for tensor in group.tensors]

    def _make(self, sizes: tuple[Sizes, ...]) -> list[_Group]:
        size = sum(aligned_bytes(*each) for each in sizes)
        if not 0 < size <= _MOST_BYTES:
            return []
        try:
            self._channel.grow_arena(self._turns * size)
            return [_Group(self._channel, sizes) for _ in range(self._turns)]
        except Error as error:
            self._may_grow = False
            wanted = describe_bytes(self._turns * size)
            log(f"some rows will be copied once more, for want of {wanted} of arena: {error}")
            return []
