"""The high-throughput calls of DeepEP's first `Buffer`."""

from typing import Any

from commd import _frameworks
from commd.compat.deep_ep._channels import Channels, most_tokens, need_rows, prefill_call
from commd.compat.deep_ep._config import aligned
from commd.compat.deep_ep._events import EventOverlap, Overlap
from commd.compat.deep_ep._handles import FlatHandle, find_handle
from commd.dispatched import TokenCounts
from commd.errors import InvalidArgumentError
from commd.routing import experts_by_rank

_PAIRS = (tuple, list)


def split_pair(x: Any) -> tuple[Any, Any]:
    return (x[0], x[1]) if isinstance(x, _PAIRS) else (x, None)


class HighThroughputCalls:
    num_sms: int
    rank: int
    group_size: int
    _channels: Channels
    _overlap: Overlap

    def get_dispatch_layout(
        self,
        topk_idx: Any,
        num_experts: int,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, None, Any, Any, EventOverlap]:
        def call() -> Any:
            buffer = self._channels.find("prefill", num_experts)
            if buffer is None:  # Making one would wait for the other ranks.
                return _count_tokens(topk_idx, num_experts, self.group_size)
            return buffer.count_tokens(topk_idx)

        counts, event = self._overlap.run(call, topk_idx, previous_event, async_finish)
        return counts.per_rank, None, counts.per_expert, counts.in_rank, event

    @prefill_call
    def dispatch(
        self,
        x: Any,
        handle: Any = None,
        num_tokens_per_rank: Any = None,
        num_tokens_per_rdma_rank: Any = None,
        is_token_in_rank: Any = None,
        num_tokens_per_expert: Any = None,
        topk_idx: Any = None,
        topk_weights: Any = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Any = None,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        channels = self._channels
        data, scales = split_pair(x)
        budget = getattr(config, "num_sms", self.num_sms)
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise InvalidArgumentError(
                    "a dispatch with a handle takes no topk_idx or topk_weights"
                )
            return self._dispatch_again(data, scales, handle, budget, previous_event, async_finish)
        if num_tokens_per_expert is None:
            raise InvalidArgumentError("a dispatch needs num_tokens_per_expert, or a handle")
        if topk_idx is None and (is_token_in_rank is None or num_worst_tokens > 0):
            raise InvalidArgumentError("this dispatch needs topk_idx")
        if topk_idx is None and topk_weights is not None:
            raise InvalidArgumentError("topk_weights needs topk_idx")
        if expert_alignment < 1:
            raise InvalidArgumentError(f"expert_alignment {expert_alignment} is not positive")
        need_rows("x", data)
        if topk_idx is not None:
            need_rows("topk_idx", topk_idx)
        experts = num_tokens_per_expert.shape[0]

        def call() -> tuple[Any, ...]:
            ids = topk_idx if topk_idx is not None else self._ids_for(is_token_in_rank, experts)
            top_k = ids.shape[-1]
            with channels.lock:
                if num_worst_tokens > 0:
                    rows, expert_rows = num_worst_tokens, []
                    tokens = min(num_worst_tokens, most_tokens(top_k))
                else:
                    counts = channels.count(experts, data, ids, budget)
                    rows, expert_rows = counts.rows, counts.expert_rows
                    tokens = max(*counts.rank_tokens, 1)
                if topk_idx is None:
                    expert_rows = self._sum_counts(num_tokens_per_expert, budget)
                got = channels.fit("prefill", experts, tokens, data, top_k)._dispatch(
                    data, ids, topk_weights, ("flat", tokens, 1, rows), budget, scales
                )
            made = FlatHandle(got)
            made.rank, made.is_token_in_rank = self.rank, is_token_in_rank
            return (
                got.x if scales is None else (got.x, got.scales),
                None if topk_idx is None else got.topk_idx,
                got.topk_weights,
                aligned(expert_rows, expert_alignment),
                made,
            )

        inputs = data, scales, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert
        results, event = self._overlap.run(call, inputs, previous_event, async_finish)
        results[-1].event = event
        return (*results, event)

    @prefill_call
    def combine(
        self,
        x: Any,
        handle: Any,
        topk_weights: Any = None,
        bias: Any = None,
        config: Any = None,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, EventOverlap]:
        found = find_handle(handle, FlatHandle)
        budget = getattr(config, "num_sms", self.num_sms)

        def call() -> tuple[Any, Any]:
            with self._channels.lock:
                return combine_with_weights(self._channels, found, x, topk_weights, bias, budget)

        inputs = x, found, topk_weights, tuple(bias) if isinstance(bias, list) else bias
        (summed, weights), event = self._overlap.run(call, inputs, previous_event, async_finish)
        return summed, weights, event

    def _dispatch_again(
        self, x: Any, scales: Any, handle: Any, budget: int, previous_event: Any, later: bool
    ) -> tuple[Any, ...]:
        found = find_handle(handle, FlatHandle)

        def call() -> Any:
            with self._channels.lock:
                buffer = self._channels.fit_handle("prefill", found.native, x)
                got = buffer.dispatch(x, handle=found.native, scales=scales, sm_budget=budget)
            return got.x if scales is None else (got.x, got.scales)

        received, event = self._overlap.run(call, (x, scales, found), previous_event, later)
        return received, None, None, None, None, event

    def _first_experts(self, like: Any, experts: int) -> Any:
        if experts % self.group_size:
            raise InvalidArgumentError(f"without topk_idx, {experts} experts must divide evenly")
        library = _frameworks.of("is_token_in_rank", like)
        firsts = range(0, experts, experts // self.group_size)
        return library.tensor(firsts, "int32", library.device(like))

    def _ids_for(self, is_token_in_rank: Any, experts: int) -> Any:
        firsts = self._first_experts(is_token_in_rank, experts)
        return is_token_in_rank.to(firsts.dtype) * (firsts + 1) - 1

    def _sum_counts(self, per_expert: Any, budget: int) -> list[int]:
        """Each rank sends each other the counts for that one's experts, as a token."""
        experts, ranks = per_expert.shape[0], self.group_size
        rows = per_expert.reshape([ranks, experts // ranks])
        ids = self._first_experts(per_expert, experts)[:, None]
        buffer = self._channels.fit("prefill", experts, ranks, rows, 1)
        got = buffer.dispatch(rows, ids, max_tokens=ranks, rows=ranks, sm_budget=budget)
        return list(_frameworks.of("x", rows).to_list(got.x.sum(0)))


def combine_with_weights(
    channels: Channels, handle: Any, x: Any, weights: Any, bias: Any, budget: int
) -> tuple[Any, Any]:
    """DeepEP does not apply the weights. It sums them as a payload of their own."""
    buffer = channels.fit_handle("prefill", handle.native, x)
    summed = buffer.combine(x, handle.native, bias=bias, sm_budget=budget)
    if weights is None:
        return summed, None
    return summed, buffer.combine(weights, handle.native, sm_budget=budget)


def _count_tokens(topk_idx: Any, experts: int, ranks: int) -> TokenCounts:
    library = _frameworks.of("topk_idx", topk_idx)
    every = topk_idx.new_ones([experts]).cumsum(0, dtype=topk_idx.dtype) - 1
    chosen = (topk_idx[..., None] == every).any(-2)
    by_rank = [chosen[:, own.start : own.stop].any(-1) for own in experts_by_rank(experts, ranks)]
    in_rank = library.module.stack(by_rank, -1)
    int32 = library.dtype("int32")
    return TokenCounts(in_rank.sum(0).to(int32), chosen.sum(0).to(int32), in_rank)
