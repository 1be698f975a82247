"""The high-throughput calls of DeepEP's first `Buffer`."""

from typing import Any

from commd import _frameworks
from commd.compat._channel import Channel
from commd.compat.deep_ep._config import aligned
from commd.compat.deep_ep._dispatch import Dispatch
from commd.compat.deep_ep._events import EventOverlap, Overlap
from commd.compat.deep_ep._handles import FlatHandle, find_handle
from commd.compat.deep_ep._joining import collective, need_rows
from commd.compat.deep_ep._routes import Route, Tokens
from commd.dispatched import TokenCounts
from commd.errors import InvalidArgumentError

_PAIRS = (tuple, list)


def split_pair(x: Any) -> tuple[Any, Any]:
    return (x[0], x[1]) if isinstance(x, _PAIRS) else (x, None)


class HighThroughputCalls:
    num_sms: int
    rank: int
    group_size: int
    _channel: Channel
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
            return _count_tokens(self._channel, topk_idx, num_experts)

        counts, event = self._overlap.run(call, topk_idx, previous_event, async_finish)
        return counts.per_rank, None, counts.per_expert, counts.in_rank, event

    @collective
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
        channel, budget = self._channel, self._budget(config)
        data, scales = split_pair(x)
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
        experts = num_tokens_per_expert.shape[0]

        def call() -> tuple[Any, ...]:
            ids = topk_idx if topk_idx is not None else self._ids_for(is_token_in_rank, experts)
            dispatch = Dispatch(channel, Tokens(data, scales, ids, topk_weights), experts, budget)
            with channel.lock:
                if num_worst_tokens > 0:
                    got, route = dispatch.run_bounded(num_worst_tokens, num_worst_tokens, True)
                else:
                    got, route = dispatch.run_exact()
                expert_rows = dispatch.expert_rows()
                if topk_idx is None:
                    expert_rows = self._sum_counts(num_tokens_per_expert, budget)
            made = FlatHandle(route)
            made.rank, made.is_token_in_rank = self.rank, is_token_in_rank
            ids = None if topk_idx is None else got.ids
            return got.payload(), ids, got.weights, aligned(expert_rows, expert_alignment), made

        inputs = data, scales, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert
        results, event = self._overlap.run(call, inputs, previous_event, async_finish)
        results[-1].event = EventOverlap(event.event)
        return (*results, event)

    @collective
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
        found, budget = find_handle(handle, FlatHandle), self._budget(config)

        def call() -> tuple[Any, Any]:
            return combine_with_weights(self._channel, found.route, x, topk_weights, bias, budget)

        inputs = x, found, topk_weights, tuple(bias) if isinstance(bias, list) else bias
        (summed, weights), event = self._overlap.run(call, inputs, previous_event, async_finish)
        return summed, weights, event

    def _budget(self, config: Any) -> int:
        return self._channel.sm_budget(getattr(config, "num_sms", self.num_sms))

    def _dispatch_again(
        self, x: Any, scales: Any, handle: Any, budget: int, previous_event: Any, later: bool
    ) -> tuple[Any, ...]:
        found = find_handle(handle, FlatHandle)

        def call() -> Any:
            with self._channel.lock:
                tokens = Tokens(x, scales, None, None)
                return found.route.send(self._channel, tokens, budget, False).payload()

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
        dispatch = Dispatch(self._channel, Tokens(rows, None, ids, None), experts, budget)
        got, _ = dispatch.run_bounded(ranks, ranks, counts=False)
        return list(_frameworks.of("x", rows).to_list(got.x.sum(0), self._channel.buffer._native))


def combine_with_weights(
    channel: Channel, route: Route, x: Any, weights: Any, bias: Any, budget: int
) -> tuple[Any, Any]:
    """DeepEP does not apply the weights. It sums them as a payload of their own."""
    with channel.lock:
        summed = route.combine(channel, x, bias, budget)
        return summed, None if weights is None else route.combine(channel, weights, None, budget)


def _count_tokens(channel: Channel, ids: Any, experts: int) -> TokenCounts:
    need_rows("topk_idx", ids)
    step = channel.most_tokens(ids.shape[-1])
    windows = [ids] if len(ids) <= step else [ids[i : i + step] for i in range(0, len(ids), step)]
    counts = [channel.buffer.count_tokens(window, _num_experts=experts) for window in windows]
    if len(counts) == 1:
        return counts[0]
    per_rank, per_expert, in_rank = zip(*counts, strict=True)
    return TokenCounts(sum(per_rank), sum(per_expert), channel.library.module.concat(in_rank))
