"""The low-latency calls of DeepEP's first `Buffer`."""

from collections.abc import Callable
from typing import Any

from commd._arguments import Quantisation
from commd.compat.deep_ep._channels import Channels, decode_call, need_rows
from commd.compat.deep_ep._events import EventOverlap, Overlap
from commd.compat.deep_ep._handles import BatchedHandle, find_handle
from commd.compat.deep_ep._masks import Masks
from commd.errors import InvalidArgumentError

_USUAL_TOP_K = 8


class LowLatencyCalls:
    group_size: int
    _channels: Channels
    _overlap: Overlap
    _masks: Masks | None
    _combine_input: Any = None

    @decode_call
    def low_latency_dispatch(
        self,
        x: Any,
        topk_idx: Any,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Any = None,
        dispatch_wait_recv_cost_stats: Any = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, ...]:
        if dispatch_wait_recv_cost_stats is not None:
            raise _no_wait_stats("dispatch_wait_recv_cost_stats")
        if use_ue8m0 and not (use_fp8 and round_scale):
            raise InvalidArgumentError("use_ue8m0 needs use_fp8 and round_scale")
        need_rows("x", x)
        quantise: Quantisation | None = None
        if use_fp8:
            quantise = "fp8_block_pow2" if round_scale else "fp8_block"
            quantise = "fp8_block_ue8m0" if use_ue8m0 else quantise
        return self._dispatch_batched(
            x,
            topk_idx,
            (num_max_dispatch_tokens_per_rank, x.shape[-1], num_experts),
            quantise,
            None,
            cumulative_local_expert_recv_stats,
            async_finish,
            return_recv_hook,
        )

    @decode_call
    def low_latency_combine(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Any = None,
        combine_wait_recv_cost_stats: Any = None,
    ) -> tuple[Any, EventOverlap, Callable[[], None] | None]:
        channels = self._channels
        if combine_wait_recv_cost_stats is not None:
            raise _no_wait_stats("combine_wait_recv_cost_stats")
        if async_finish and return_recv_hook:
            raise InvalidArgumentError("return_recv_hook excludes async_finish")
        found = find_handle(handle, BatchedHandle)
        if topk_weights is None or topk_idx is None:
            raise InvalidArgumentError("low_latency_combine needs topk_idx and topk_weights")
        if zero_copy:
            if self._combine_input is None:
                raise InvalidArgumentError(
                    "zero_copy needs get_next_low_latency_combine_buffer first"
                )
            x, self._combine_input = self._combine_input, None

        def call() -> Any:
            with channels.lock:
                buffer = channels.fit_handle("decode", found.native, x)
                return buffer.combine(
                    x, found.native, topk_weights, topk_idx=topk_idx, out=out, hook=return_recv_hook
                )

        inputs = x, topk_idx, topk_weights, found
        result, event = self._overlap.run(call, inputs, None, async_finish)
        summed, hook = result if return_recv_hook else (result, None)
        return summed, event, hook

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Any:
        found = find_handle(handle, BatchedHandle)
        self._combine_input = found.native._words.new_empty(
            [*found.native._row_shape, found.hidden], dtype=found.dtype
        )
        return self._combine_input

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is nothing to clean, so this only makes room."""
        with self._channels.lock:
            self._channels.reserve(
                "decode",
                num_experts,
                num_max_dispatch_tokens_per_rank,
                hidden,
                min(_USUAL_TOP_K, num_experts),
            )
            if self._masks is not None:
                self._masks.placement(num_experts)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        self._need_masks().update(range(rank_to_mask, rank_to_mask + 1), bool(mask))

    def low_latency_query_mask_buffer(self, mask_status: Any) -> None:
        if tuple(getattr(mask_status, "shape", ())) != (self.group_size,):
            raise InvalidArgumentError(f"mask_status must be a tensor of {self.group_size} values")
        mask_status[:] = self._need_masks().read(self._channels.all_of("decode"))

    def low_latency_clean_mask_buffer(self) -> None:
        self._need_masks().update(range(self.group_size), False)

    def _need_masks(self) -> Masks:
        if self._masks is None:
            raise InvalidArgumentError("masks need a buffer that was made with enable_shrink")
        return self._masks

    def _dispatch_batched(
        self,
        x: Any,
        topk_idx: Any,
        sizes: tuple[int, ...],
        quantise: Quantisation | None,
        factors: Any,
        statistics: Any,
        async_finish: bool,
        hook: bool,
    ) -> tuple[Any, ...]:
        """`sizes` starts with the most tokens, ends with the experts, and goes in the handle."""
        channels, tokens, experts = self._channels, sizes[0], sizes[-1]
        need_rows("topk_idx", topk_idx)
        own_tokens, top_k = topk_idx.shape[-2:]
        if tokens is None or own_tokens > tokens:
            problem = (
                f"there are {own_tokens} tokens, but num_max_dispatch_tokens_per_rank is {tokens}"
            )
            raise InvalidArgumentError(problem)
        if async_finish and hook:
            raise InvalidArgumentError("return_recv_hook excludes async_finish")
        has_scales = quantise is not None and factors is None

        def call() -> tuple[Any, ...]:
            with channels.lock:
                got = channels.fit("decode", experts, tokens, x, top_k)._dispatch(
                    x,
                    topk_idx,
                    None,
                    ("batched", tokens, 1, None),
                    placement=self._masks and self._masks.placement(experts),
                    quantise=quantise,
                    factors=factors,
                    column_major_scales=has_scales,
                    hook=hook,
                )
            counts = got.handle.expert_rows
            if statistics is not None:
                got.hook = _add_once_received(got.hook, statistics, counts)
            made = BatchedHandle(got)
            made.sizes = sizes
            made.hidden, made.dtype = x.shape[-1], x.dtype
            return (got.x, got.scales) if has_scales else got.x, counts, made

        inputs = x, topk_idx, factors, statistics
        (received, counts, made), event = self._overlap.run(call, inputs, None, async_finish)
        made.event = event
        return received, counts, made, event, made.hook


def _no_wait_stats(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is not supported; `commctl describe` shows who is late")


def _add_once_received(
    hook: Callable[[], None] | None, statistics: Any, counts: Any
) -> Callable[[], None] | None:
    due = [counts]

    def receive() -> None:
        if hook is not None:
            hook()
        if due:
            statistics.add_(due.pop())

    if hook is None:
        receive()
    return hook and receive
