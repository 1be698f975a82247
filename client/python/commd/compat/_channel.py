"""The MoE buffer behind a drop-in, which takes calls of any shape."""

import functools
import math
import threading
from typing import Any

from commd import _frameworks
from commd._frameworks import FrameworkName
from commd._native import max_choices, max_hidden, max_moe_tokens
from commd.compat._fallback import Offer
from commd.compat._settings import MIB
from commd.errors import ConflictError, OutOfMemoryError
from commd.moe_buffer import MoeBuffer

# What a slot has for rows and tables. The first is the most that it can; the others are slower, and
# are for a full quota when the engine has no path of its own.
_ROOMS = (57 * MIB // 2, 6 * MIB, 5 * MIB // 4)
_SIZING_HIDDEN = 4096


class Channel:
    """Under inline launch it has all its memory from the start, so no call needs the daemon.

    Under daemon launch every call does, and staging grows to what the calls need. Hold `lock`
    through a call that is several operations.
    """

    def __init__(
        self, offer: Offer, framework: FrameworkName | None = None, **options: Any
    ) -> None:
        self.lock = threading.RLock()
        self._owner = offer.owner
        self.buffer, self._room = _join(offer, options)
        self.library = _frameworks.named(framework or offer.peers.framework)
        self.masks_lost = bool(options.get("mask_lost"))
        self._no_ids = self.library.tensor([], "int32", self.buffer.device).reshape([0, 1])
        self._grows = self.buffer.launch != "inline"
        self._shares_gpu = self.buffer._native.shares_gpu
        self.counts_within_dispatch = self.buffer._native.counts_within_dispatch()
        self.shares_arenas = not (self._grows or self.masks_lost)
        self._arena_bytes = 0
        self._asked = 1, 1, 1  # By this rank. A peer may have grown the buffer further.

    def most_tokens(self, top_k: int) -> int:
        """That a rank can have in one operation. Its tables get a third of the room."""
        top_k = max(top_k, 1)
        fitting = (self._room // 3 - 4096) // (4 * (top_k + max(top_k, self.buffer.world_size)))
        return min(max_moe_tokens, max_choices // top_k, fitting)

    def sm_budget(self, num_sms: int) -> int:
        """The caller's number is for a GPU of its own. On a shared one it could starve a peer."""
        return 0 if self._shares_gpu else num_sms

    def is_capturing(self) -> bool:
        return self.library.is_capturing(self.buffer.device)

    def follow(self) -> None:
        """Later work on the current stream waits for the buffer's last operation."""
        self.buffer._native.follow(self.library.stream(self.buffer.device))

    def add_to(self, statistics: Any, counts: Any) -> None:
        """As a kernel would, in whichever mode the caller made `statistics`."""
        with self.library.inference_mode(True):
            statistics.add_(counts)

    def barrier(self) -> None:
        """Later work on the stream waits until every rank's has come here."""
        with self.lock:
            self.buffer.count_rows(self._no_ids)

    def grow_arena(self, size: int) -> None:
        """By room for `size` more bytes, unless a peer has done that."""
        needed = self._arena_bytes + size
        if needed > self.buffer._native.spec().arena_bytes:
            self.buffer.resize(arena_bytes=needed)
        self._arena_bytes = needed

    def fit(self, tokens: int, rows: int, row_bytes: int, top_k: int) -> MoeBuffer:
        """The buffer, with room for a call in which `rows` arrive or leave."""
        if not self._grows:
            return self.buffer
        buffer = self.buffer
        hidden = min(max(-(-row_bytes // 2), 1), max_hidden)
        top_k = max(top_k, self._asked[2])
        # Staging has this many rows for each of the buffer's tokens.
        tokens = max(tokens, -(-rows // max(buffer.world_size, 2 * top_k)))
        needed = min(tokens, self.most_tokens(top_k)), hidden, top_k
        if all(size <= asked for size, asked in zip(needed, self._asked, strict=True)):
            return buffer
        if self.is_capturing():
            raise ConflictError(
                f"under daemon launch, {self._owner} cannot grow during graph capture; make the "
                "largest call once before capturing"
            )
        # Asking for less than a peer has grown it to would be a shrink.
        top_k, hidden = max(top_k, buffer.top_k), max(hidden, buffer.hidden)
        tokens = max(1 << math.ceil(math.log2(max(tokens, 1))), buffer.max_tokens)
        tokens = min(tokens, max_moe_tokens, max_choices // top_k)
        buffer.resize(max_tokens=tokens, hidden=hidden, top_k=top_k)
        self._asked = max(tokens, needed[0]), hidden, top_k
        return buffer


def row_bytes(x: Any) -> int:
    """For `fit`. A row of 8-bit codes counts twice, which covers its scales."""
    return int(x.shape[-1] * max(x.element_size(), 2))


def _join(offer: Offer, options: dict[str, Any]) -> tuple[MoeBuffer, int]:
    peers = offer.peers
    options |= {"num_experts": peers.world_size, "top_k": 1, "_any_shape": True}
    join = functools.partial(offer.join, peers.client().moe_buffer, "moe", **options)
    if peers.options()["launch"] != "inline":
        buffer = join(max_tokens=1, hidden=1)
        if buffer.launch != "inline":
            return buffer, _ROOMS[0]
        buffer.close()

    def join_with(room: int) -> tuple[MoeBuffer, int]:
        tokens = -(-room // (peers.world_size * 2 * _SIZING_HIDDEN))
        return join(max_tokens=tokens, hidden=_SIZING_HIDDEN, launch="inline"), room

    for room in _ROOMS[:-1]:
        try:
            return join_with(room)
        except OutOfMemoryError:
            if offer.can_fall_back():
                raise
    return join_with(_ROOMS[-1])
