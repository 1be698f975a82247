"""DeepEP's second interface."""

import os
from typing import Any

from commd._groups import members_of
from commd._peers import Peers
from commd.compat._takeover import DEEP_EP, fallback_for, replaced
from commd.compat.deep_ep._channels import Channels, need_rows, prefill_call
from commd.compat.deep_ep._config import aligned, round_up
from commd.compat.deep_ep._events import EventHandle, EventOverlap, Overlap, wait_for
from commd.compat.deep_ep._high_throughput import combine_with_weights, split_pair
from commd.dispatched import Dispatched, Handle
from commd.errors import InvalidArgumentError


class EPHandle:
    """Its tensors are made on the current stream each time that they are read."""

    event = EventOverlap()

    def __init__(self, native: Handle, experts: int, alignment: int, counts: list[int]) -> None:
        self.native, self.num_experts, self.expert_alignment = native, experts, alignment
        self.num_max_tokens_per_rank = native.max_tokens
        self.do_expand = native.layout == "grouped"
        self.num_recv_tokens_per_expert_list = counts

    @property
    def topk_idx(self) -> Any:
        self.event.current_stream_wait()
        return self.native._own_ids()

    @property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Any:
        self.event.current_stream_wait()
        rows = self.native.rank_rows
        return rows.cumsum(0, dtype=rows.dtype)

    @property
    def num_unaligned_recv_tokens_per_expert(self) -> Any:
        self.event.current_stream_wait()
        return self.native.expert_rows

    @property
    def psum_num_recv_tokens_per_expert(self) -> Any:
        rows, step = self.num_unaligned_recv_tokens_per_expert, self.expert_alignment
        if self.do_expand:
            return self.native.expert_offsets[:-1] + rows
        return ((rows + (step - 1)) // step * step).cumsum(0, dtype=rows.dtype)

    @property
    def recv_src_metadata(self) -> Any:
        """One column: each row's source rank * num_max_tokens_per_rank + its token, or -1."""
        self.event.current_stream_wait()
        return self.native._sources()[:, None]

    def record_stream(self, stream: Any) -> None:
        self.native._words.record_stream(stream)


class ElasticBuffer:
    _peers: Peers

    def __new__(cls, group: Any, *arguments: Any, **options: Any) -> Any:
        peers = Peers(members_of(group))
        if original := fallback_for(peers, DEEP_EP, "ElasticBuffer"):
            return original(group, *arguments, **options)
        made = super().__new__(cls)
        made._peers = peers
        return made

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        if num_cpu_bytes:
            raise InvalidArgumentError("num_cpu_bytes is not supported: commd has no host storage")
        peers = self._peers
        self.group, self.rank_idx, self.num_ranks = group, peers.rank, peers.world_size
        self.num_bytes, self.num_max_tokens_per_rank = num_bytes, num_max_tokens_per_rank
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        timeout = max(num_cpu_timeout_secs, num_gpu_timeout_secs)
        self._overlap = Overlap(peers.framework, peers.client().backend == "cuda")
        deadline = None if os.environ.get("COMMD_TIMEOUT") else timeout
        self._channels = Channels(peers, "DeepEP's ElasticBuffer", self._overlap.library, deadline)

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        arguments = dict(locals())
        if original := replaced.get((DEEP_EP, "ElasticBuffer")):
            return int(original.get_buffer_size_hint(**arguments))
        rows = members_of(group).world_size * num_max_tokens_per_rank
        return round_up(max(rows * (2 * hidden + 8 * num_topk), 1), 2 << 20)

    @staticmethod
    def capture() -> Any:
        original = replaced.get((DEEP_EP, "ElasticBuffer"))
        return original.capture() if original else EventHandle()

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *bandwidths: float, **more_bandwidths: float
    ) -> int:
        """The most that a call takes with num_sms=0."""
        return self._budget(0) or 32

    def get_comm_stream(self) -> Any:
        return self._overlap.stream()

    def destroy(self) -> None:
        self._channels.close()

    @prefill_call
    def dispatch(
        self,
        x: Any,
        topk_idx: Any = None,
        topk_weights: Any = None,
        cumulative_local_expert_recv_stats: Any = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Any = None,
        previous_event_before_epilogue: Any = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Any, ...]:
        channels, budget = self._channels, self._budget(num_sms)
        data, scales = split_pair(x)
        statistics = cumulative_local_expert_recv_stats
        tokens = num_max_tokens_per_rank or self.num_max_tokens_per_rank
        alignment, experts = expert_alignment or 1, num_experts or 0
        if handle is not None:
            _check_handle(handle)
            if topk_idx is not None or do_cpu_sync:
                raise InvalidArgumentError(
                    "a dispatch with a handle takes no topk_idx or do_cpu_sync"
                )
            for name, value in [
                ("do_expand", do_expand),
                ("num_experts", num_experts),
                ("num_max_tokens_per_rank", num_max_tokens_per_rank),
                ("expert_alignment", expert_alignment),
            ]:
                if value is not None and value != getattr(handle, name):
                    problem = f"{name} is {value}, but the handle has {getattr(handle, name)}"
                    raise InvalidArgumentError(problem)
        elif topk_idx is None or not experts or not tokens:
            needs = "topk_idx, num_experts and num_max_tokens_per_rank, or a handle"
            raise InvalidArgumentError(f"a dispatch needs {needs}")
        else:
            need_rows("x", data)
            need_rows("topk_idx", topk_idx)

        def send() -> tuple[Dispatched, EPHandle]:
            rows, counts = None, []
            if do_cpu_sync is None or do_cpu_sync:
                counted = channels.count(experts, data, topk_idx, budget)
                counts = aligned(counted.expert_rows, alignment)
                rows = sum(counts) if do_expand else counted.rows
            most = max(tokens, self.num_max_tokens_per_rank)
            arrangement = "grouped" if do_expand else "flat", tokens, alignment, rows
            got = channels.fit("prefill", experts, most, data, topk_idx.shape[-1])._dispatch(
                data, topk_idx, topk_weights, arrangement, budget, scales, do_zero_padding
            )
            return got, EPHandle(got.handle, experts, alignment, counts)

        def send_again(earlier: EPHandle) -> tuple[Dispatched, EPHandle]:
            buffer = channels.fit_handle("prefill", earlier.native, data)
            options = {"scales": scales, "sources": do_zero_padding, "sm_budget": budget}
            return buffer.dispatch(
                data, None, topk_weights, handle=earlier.native, **options
            ), earlier

        def call() -> tuple[Any, ...]:
            wait_for(previous_event_before_epilogue)
            with channels.lock:
                got, made = send() if handle is None else send_again(handle)
            if statistics is not None:
                statistics.add_(got.handle.expert_rows)
            if do_zero_padding:
                got._zero_unused(got.x, got.scales)
            if use_tma_aligned_col_major_sf and scales is not None:
                got.scales = _column_major(got.scales)
            received = got.x if scales is None else (got.x, got.scales)
            return received, got.topk_idx, got.topk_weights, made

        inputs = data, scales, topk_idx, topk_weights, statistics, handle
        results, event = self._overlap.run(call, inputs, previous_event, async_with_compute_stream)
        if handle is None:
            results[-1].event = event
        return (*results, event)

    @prefill_call
    def combine(
        self,
        x: Any,
        handle: EPHandle,
        topk_weights: Any = None,
        bias: Any = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Any = None,
        previous_event_before_epilogue: Any = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, EventOverlap]:
        channels, budget = self._channels, self._budget(num_sms)
        _check_handle(handle)
        if topk_weights is not None and handle.do_expand:
            raise InvalidArgumentError(
                "topk_weights is not supported in the combine of an expanded dispatch"
            )

        def call() -> tuple[Any, Any]:
            wait_for(previous_event_before_epilogue)
            with channels.lock:
                return combine_with_weights(channels, handle, x, topk_weights, bias, budget)

        inputs = x, handle, topk_weights, tuple(bias) if isinstance(bias, list) else bias
        results, event = self._overlap.run(call, inputs, previous_event, async_with_compute_stream)
        return (*results, event)

    def _budget(self, num_sms: int) -> int:
        return num_sms or (0 if self.prefer_overlap_with_compute else 64)


def _check_handle(handle: object) -> None:
    if not isinstance(handle, EPHandle):
        raise InvalidArgumentError("handle is not one that commd's ElasticBuffer returned")


def _column_major(scales: Any) -> Any:
    """Each column starts on a 16-byte boundary."""
    rows, columns = scales.shape
    padded = scales.new_empty([columns, round_up(rows, 16 // scales.element_size())])
    padded[:, :rows] = scales.T
    return padded[:, :rows].T
