"""The MoE buffers behind a DeepEP buffer, which take their shape from the calls."""

import collections
import math
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from commd._arguments import Role
from commd._frameworks import Framework
from commd._native import max_choices, max_moe_tokens
from commd._peers import Peers
from commd._refusals import layer_call
from commd.compat._takeover import drop_in_options, log
from commd.dispatched import Handle, HostCounts
from commd.errors import AbortedError, ConflictError, InvalidArgumentError
from commd.moe_buffer import MoeBuffer

_FIRST_TOKENS = 256

# For DeepEP's collective calls, on an object that has `_channels`.
prefill_call = layer_call(lambda given: given[0]._channels.count_refusal("prefill", given))
decode_call = layer_call(lambda given: given[0]._channels.count_refusal("decode", given))


def most_tokens(top_k: int) -> int:
    return min(max_moe_tokens, max_choices // max(top_k, 1))


def need_rows(name: str, tensor: Any) -> None:
    if getattr(tensor, "ndim", 0) < 2:
        found = (
            f"has shape {list(tensor.shape)}"
            if hasattr(tensor, "shape")
            else f"is a {type(tensor).__name__}"
        )
        raise InvalidArgumentError(f"{name} {found}, but must be a tensor of rows")


@dataclass
class _Channel:
    buffer: MoeBuffer
    # What this rank has asked for. A peer may have grown it further.
    tokens: int
    hidden: int
    top_k: int

    def holds(self, tokens: int, hidden: int, top_k: int) -> bool:
        return tokens <= self.tokens and hidden <= self.hidden and top_k <= self.top_k


def _close(channels: dict[Any, _Channel]) -> None:
    while channels:
        channels.popitem()[1].buffer.close()


class Channels:
    """One for each role and number of experts. Hold `lock` through each of DeepEP's calls."""

    def __init__(
        self,
        peers: Peers,
        owner: str,
        library: Framework,
        timeout: float | None = None,
        mask_lost: bool = False,
    ) -> None:
        self.lock = threading.RLock()
        self._peers, self._client, self._owner = peers, peers.client(), owner
        on_gpu = self._client.backend == "cuda"
        self.is_capturing = library.module.cuda.is_current_stream_capturing if on_gpu else bool
        self._options: dict[str, Any] = drop_in_options(peers) | {"timeout": timeout}
        self._mask_lost = mask_lost
        self._open: dict[tuple[Role, int], _Channel] = {}
        self._refusals: collections.Counter[Role] = collections.Counter()
        # Handles and hooks may outlive their buffer, and must not keep its memory.
        self.close = weakref.finalize(self, _close, self._open)

    def fit(self, role: Role, experts: int, tokens: int, x: Any, top_k: int) -> MoeBuffer:
        """A buffer for `tokens` rows like those of `x`. Ranks may differ only in `tokens`."""
        hidden = x.shape[-1] * ((x.element_size() + 1) // 2)
        channel = self._open.get((role, experts))
        if channel is None or not channel.holds(tokens, hidden, top_k):
            channel = self.reserve(role, experts, tokens, hidden, top_k)
        return channel.buffer

    def find(self, role: Role, experts: int) -> MoeBuffer | None:
        channel = self._open.get((role, experts))
        return None if channel is None else channel.buffer

    def all_of(self, role: Role) -> list[MoeBuffer]:
        return [channel.buffer for (own, _), channel in self._open.items() if own == role]

    def first(self) -> MoeBuffer | None:
        return next((channel.buffer for channel in self._open.values()), None)

    def fit_handle(self, role: Role, handle: Handle, x: Any) -> MoeBuffer:
        need_rows("x", x)
        routing = handle._native
        return self.fit(role, routing.num_experts, handle.max_tokens, x, routing.top_k)

    def reserve(self, role: Role, experts: int, tokens: int, hidden: int, top_k: int) -> _Channel:
        if not self.close.alive:
            raise AbortedError(f"{self._owner} has been destroyed")
        channel = self._open.get((role, experts))
        wanted = f"{tokens} tokens of {hidden} with top {top_k} of {experts} experts"
        if channel and channel.holds(tokens, hidden, top_k):
            return channel
        if self.is_capturing():
            has = "no memory yet" if channel is None else f"room for {channel.tokens} tokens"
            has += "" if channel is None else f" of {channel.hidden} with top {channel.top_k}"
            raise ConflictError(
                f"{self._owner} cannot grow during graph capture: it has {has}, and the call needs "
                f"{wanted}; make the largest call once before capturing"
            )
        if channel is None:
            channel = self._open[role, experts] = self._create(role, experts)
        if channel.holds(tokens, hidden, top_k):
            return channel
        buffer = channel.buffer
        if tokens > most_tokens(top_k):
            raise InvalidArgumentError(f"{wanted} are too many; the limit is {most_tokens(top_k)}")
        # Asking for less than a peer has grown it to would be a shrink.
        top_k, hidden = max(top_k, buffer.top_k), max(hidden, buffer.hidden)
        roomy = min(1 << math.ceil(math.log2(max(tokens, 1))), most_tokens(top_k))
        tokens = max(tokens if role == "decode" else roomy, tokens, buffer.max_tokens)
        buffer.resize(max_tokens=tokens, hidden=hidden, top_k=top_k)
        channel.tokens, channel.hidden, channel.top_k = tokens, hidden, top_k
        return channel

    def count(self, experts: int, x: Any, topk_idx: Any, sm_budget: int) -> HostCounts:
        """What a dispatch would bring."""
        tokens, top_k = topk_idx.shape
        if self.is_capturing():
            raise ConflictError(
                "a dispatch that gives exact sizes waits for the GPU, and so cannot be captured; "
                "pass num_worst_tokens, or do_cpu_sync=False"
            )
        buffer = self.fit("prefill", experts, tokens, x, top_k)
        counts = buffer.count_rows(
            topk_idx, max_tokens=most_tokens(top_k), sm_budget=sm_budget
        ).read()
        buffer.check()
        return counts

    def count_refusal(self, role: Role, given: list[object]) -> None:
        """A bad call may not say which buffer it was for. So all count it, later ones too."""
        with self.lock:
            self._refusals[role] += 1
            for buffer in self.all_of(role):
                buffer._count_refusal(*given)

    def _create(self, role: Role, experts: int) -> _Channel:
        """With sizes that no call affects, since ranks must agree on them."""
        tokens = 1 if role == "decode" else _FIRST_TOKENS
        buffer = self._client.moe_buffer(
            self._peers.new_name(role),
            max_tokens=tokens,
            hidden=1,
            num_experts=experts,
            top_k=1,
            role=role,
            mask_lost=self._mask_lost and role == "decode",
            **self._options,
        )
        for _ in range(self._refusals[role]):
            buffer._count_refusal()
        place = f"rank {buffer.rank} of {buffer.world_size}"
        log(f'{place}: buffer "{buffer.name}" serves {self._owner}')
        return _Channel(buffer, tokens, 1, 1)
