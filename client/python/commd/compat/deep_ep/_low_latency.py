"""The low-latency calls of DeepEP's first `Buffer`."""

from collections.abc import Callable
from typing import Any

from commd import _frameworks
from commd._arguments import Quantisation
from commd._outputs import Empty, Outputs, make_outputs
from commd.compat._arena import TensorRing
from commd.compat._channel import Channel, row_bytes
from commd.compat._reducer import PDL
from commd.compat.deep_ep._events import EventOverlap, Overlap
from commd.compat.deep_ep._handles import BatchedHandle, find_handle
from commd.compat.deep_ep._joining import collective, need_rows
from commd.compat.deep_ep._masks import Masks
from commd.compat.deep_ep._routes import Route
from commd.errors import InvalidArgumentError
from commd.moe_buffer import MoeBuffer

_USUAL_TOP_K = 8


class LowLatencyCalls:
    group_size: int
    _channel: Channel
    _overlap: Overlap
    _masks: Masks | None
    _received: TensorRing
    _combine_inputs: TensorRing
    _combine_input: Any = None

    @collective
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
        *,
        x_global_scale: Any = None,
        use_nvfp4: bool = False,
    ) -> tuple[Any, ...]:
        if dispatch_wait_recv_cost_stats is not None:
            raise _no_wait_stats("dispatch_wait_recv_cost_stats")
        if use_ue8m0 and not (use_fp8 and round_scale):
            raise InvalidArgumentError("use_ue8m0 needs use_fp8 and round_scale")
        need_rows("x", x)
        quantise: Quantisation | None = None
        factor = None
        if use_nvfp4:
            quantise = "nvfp4"
            factor = None if x_global_scale is None else x_global_scale.reshape([-1])[:1]
        elif use_fp8:
            quantise = "fp8_block_pow2" if round_scale else "fp8_block"
            quantise = "fp8_block_ue8m0" if use_ue8m0 else quantise
        return self._dispatch_batched(
            x,
            topk_idx,
            (num_max_dispatch_tokens_per_rank, x.shape[-1], num_experts),
            quantise,
            factor,
            cumulative_local_expert_recv_stats,
            async_finish,
            return_recv_hook,
        )

    @collective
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
        overlap: bool = False,
        src_signals: Any = None,
        src_signal_expect_value: int = 0,
        *,
        packed_recv_count: Any = None,
        comp_signal: Any = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
    ) -> tuple[Any, EventOverlap, Callable[[], None] | None]:
        """The arguments after `overlap` count only with it."""
        channel = self._channel
        if overlap:
            raise InvalidArgumentError(
                "overlap is not supported: commd's combine cannot start before x is complete"
            )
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
            need_rows("x", x)
            native = found.route.handle
            sums = out
            if return_recv_hook and out is not None:
                sums = _frameworks.of("out", out).module.empty_like(out)
            with channel.lock:
                buffer = self._fit(
                    native.max_tokens, found.sizes[-1], row_bytes(x), found.route.top_k
                )
                return buffer.combine(x, native, topk_weights, topk_idx=topk_idx, out=sums, pdl=PDL)

        # It is never split. Its first half would wait for its peers' weights anyway, and its second
        # could read inputs that DeepEP's callers are free to overwrite by then.
        inputs = x, topk_idx, topk_weights, found
        summed, event = self._overlap.run(call, inputs, None, async_finish)
        if not return_recv_hook:
            return summed, event, None
        if out is None:
            return summed, event, channel.follow

        def deliver() -> None:
            with channel.library.inference_mode(True):
                out[:] = summed

        return out, event, self._overlap.pin(_after(channel.follow, deliver))

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Any:
        found = find_handle(handle, BatchedHandle)
        shape, words = (*found.route.handle._row_shape, found.hidden), found.route.words
        self._combine_input = None
        with self._channel.lock:
            kept = self._combine_inputs.take((shape, found.dtype))
            if kept:  # The last combine may be reading it on another stream.
                self._channel.follow()
        self._combine_input = kept[0] if kept else words.new_empty(shape, dtype=found.dtype)
        return self._combine_input

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is nothing to clean, so this only makes room under daemon launch."""
        with self._channel.lock:
            top_k = min(_USUAL_TOP_K, num_experts)
            self._fit(num_max_dispatch_tokens_per_rank, num_experts, 2 * hidden, top_k)
            if self._masks is not None:
                self._masks.placement(num_experts)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        self._need_masks().update(range(rank_to_mask, rank_to_mask + 1), bool(mask))

    def low_latency_query_mask_buffer(self, mask_status: Any) -> None:
        if tuple(getattr(mask_status, "shape", ())) != (self.group_size,):
            raise InvalidArgumentError(f"mask_status must be a tensor of {self.group_size} values")
        with self._channel.library.inference_mode(True):
            mask_status[:] = self._need_masks().read()

    def low_latency_clean_mask_buffer(self) -> None:
        """A rank that was masked for stalling comes back, if it makes this call too."""
        masks = self._need_masks()
        if not self._channel.is_capturing():  # A graph can only undo the caller's own masks.
            with self._channel.lock:
                self._channel.buffer.readmit()
        masks.update(range(self.group_size), False)

    def _need_masks(self) -> Masks:
        if self._masks is None:
            raise InvalidArgumentError("masks need a buffer that was made with enable_shrink")
        return self._masks

    def _fit(self, tokens: int, experts: int, size: int, top_k: int) -> MoeBuffer:
        rows = self.group_size * tokens * min(top_k, -(-experts // self.group_size))
        return self._channel.fit(tokens, rows, size, top_k)

    def _make_outputs(self, sizes: Outputs, empty: Empty) -> Outputs:
        kept = self._received.take(*filter(None, (sizes.x, sizes.scales)))
        if kept is None:
            return make_outputs(sizes, empty)
        return Outputs(kept[0], sizes.scales and kept[1], empty(*sizes.words), None, None, None, [])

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
        tokens, experts = sizes[0], sizes[-1]
        need_rows("topk_idx", topk_idx)
        own_tokens, top_k = topk_idx.shape[-2:]
        if tokens is None or own_tokens > tokens:
            problem = (
                f"there are {own_tokens} tokens, but num_max_dispatch_tokens_per_rank is {tokens}"
            )
            raise InvalidArgumentError(problem)
        if async_finish and hook:
            raise InvalidArgumentError("return_recv_hook excludes async_finish")
        is_fp8 = quantise is not None and quantise.startswith("fp8_block")
        channel = self._channel  # A hook that held `self` would keep the buffer's memory.
        copies: list[Any] = []

        def own(tensor: Any) -> Any:
            """The second half reads its inputs again if the ranks choose another transport."""
            if not (hook and hasattr(tensor, "clone")):
                return tensor
            copies.append(tensor.clone())
            return copies[-1]

        def call() -> tuple[Any, ...]:
            with channel.lock:
                got = self._fit(tokens, experts, row_bytes(x), top_k)._dispatch(
                    own(x),
                    own(topk_idx),
                    None,
                    ("batched", tokens, 1, None),
                    placement=own(self._masks and self._masks.placement(experts)),
                    quantise=quantise,
                    factors=own(factors),
                    column_major_scales=is_fp8,
                    hook=hook,
                    pdl=PDL,
                    num_experts=experts,
                    # Peers store into the results only of a call that is not split.
                    make=make_outputs if hook else self._make_outputs,
                )
            counts = got.handle.expert_rows
            received = (got.x, got.scales) if is_fp8 else got.x
            steps: list[Callable[[], None]] = []  # For when the rows have been received.
            if statistics is not None:
                steps.append(lambda: channel.add_to(statistics, counts))
            if quantise == "nvfp4":
                tiles, fill = _as_tiles(got.scales)
                received = got.x.permute(1, 2, 0), tiles
                steps.append(fill)
            if got.hook is None:
                for step in steps:
                    step()
            else:
                # A later call may run the second half on its own stream. The copies can be freed
                # only once the hook has made this stream wait for that.
                got.hook = self._overlap.pin(_after(got.hook, *steps, copies.clear))
            made = BatchedHandle(Route(got.handle), got.hook)
            made.sizes = sizes
            made.hidden, made.dtype = x.shape[-1], x.dtype
            return received, counts, made

        inputs = x, topk_idx, factors, statistics
        (received, counts, made), event = self._overlap.run(call, inputs, None, async_finish)
        made.event = EventOverlap(event.event)
        return received, counts, made, event, made.hook


def _no_wait_stats(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is not supported; `commctl describe` shows who is late")


def _after(hook: Callable[[], None], *steps: Callable[[], None]) -> Callable[[], None]:
    """A hook that also takes these steps, the first time."""
    due = list(steps)

    def receive() -> None:
        hook()
        while due:
            due.pop(0)()

    return receive


def _as_tiles(scales: Any) -> tuple[Any, Callable[[], None]]:
    """NVFP4 scales as a masked grouped matmul reads them, and the work of filling those in.

    Each expert's are in tiles of 128 rows and 4 columns, with a row's 32 apart side by side.
    """
    experts, rows, columns = scales.shape
    down, across = -(-rows // 128), -(-columns // 4)
    tiles = scales.new_empty([experts, down, across, 32, 4, 4])

    def fill() -> None:
        padded = scales
        if (rows, columns) != (down * 128, across * 4):
            padded = scales.new_zeros([experts, down * 128, across * 4])
            padded[:, :rows, :columns] = scales
        tiles.copy_(padded.view(experts, down, 4, 32, across, 4).permute(0, 1, 4, 3, 2, 5))

    return tiles.permute(3, 4, 1, 5, 2, 0), fill
