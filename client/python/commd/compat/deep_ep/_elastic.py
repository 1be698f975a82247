"""DeepEP's second interface."""

from typing import Any

from commd._arguments import Layout
from commd._groups import members_of
from commd.compat import _settings
from commd.compat._channel import Channel
from commd.compat._takeover import DEEP_EP, original, replaced
from commd.compat.deep_ep import _joining
from commd.compat.deep_ep._config import aligned, round_up
from commd.compat.deep_ep._dispatch import Dispatch
from commd.compat.deep_ep._ep_handle import EPHandle
from commd.compat.deep_ep._events import EventHandle, EventOverlap, Overlap, wait_for
from commd.compat.deep_ep._high_throughput import combine_with_weights, split_pair
from commd.compat.deep_ep._joining import collective
from commd.compat.deep_ep._routes import Tokens
from commd.errors import InvalidArgumentError

_HOME = DEEP_EP, "ElasticBuffer"
# If outputs for any routing would be larger, a dispatch counts first.
_SMALL_BYTES = 128 * _settings.MIB


class ElasticBuffer:
    num_scaleout_ranks = num_rdma_ranks = 1
    scaleout_rank_idx = 0
    _channel: Channel

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        given = _joining.bind(ElasticBuffer.__init__, arguments, options)
        objection = None
        if given["num_cpu_bytes"]:
            objection = "num_cpu_bytes needs host storage, which commd lacks"
        seconds = max(given["num_cpu_timeout_secs"], given["num_gpu_timeout_secs"])
        timeout = _settings.unless_set("COMMD_TIMEOUT", seconds)
        made = _joining.make(cls, _HOME, given, objection, timeout=timeout)
        return made or original(*_HOME)(*arguments, **options)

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
        **unknown: Any,
    ) -> None:
        buffer = self._channel.buffer
        self.group, self.num_max_tokens_per_rank = group, num_max_tokens_per_rank
        self.rank_idx = self.scaleup_rank_idx = buffer.rank
        self.num_ranks = self.num_scaleup_ranks = self.num_nvlink_ranks = buffer.world_size
        self.num_bytes = num_bytes or _size_hint(
            buffer.world_size * num_max_tokens_per_rank, hidden, num_topk
        )
        self.deterministic, self.explicitly_destroy = deterministic, explicitly_destroy
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or (65 if allow_hybrid_mode else 17)
        self._overlap = Overlap(self._channel.library, buffer.device)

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
        if own := replaced.get(_HOME):
            return int(own.get_buffer_size_hint(**arguments))
        return _size_hint(members_of(group).world_size * num_max_tokens_per_rank, hidden, num_topk)

    @staticmethod
    def capture() -> Any:
        own = replaced.get(_HOME)
        return own.capture() if own else EventHandle()

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *bandwidths: float, **more_bandwidths: float
    ) -> int:
        """The most that a call takes with num_sms=0."""
        return self._budget(0) or 32

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """commd has no queue pairs, and takes any number."""
        return min(num_sms, self.num_allocated_qps)

    def get_physical_domain_size(self) -> tuple[int, int]:
        return 1, self.num_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return 1, self.num_ranks

    def get_comm_stream(self) -> Any:
        return self._overlap.stream()

    def destroy(self) -> None:
        self._channel.buffer.close()

    @collective
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        channel = self._channel
        channel.barrier()
        if with_cpu_sync:
            if channel.buffer.device is not None:
                channel.buffer._native.synchronize(channel.library.stream(channel.buffer.device))
                channel.library.module.cuda.synchronize(channel.buffer.device)
            channel.buffer.check()

    @collective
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
        channel, budget = self._channel, self._budget(num_sms)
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
        sent = Tokens(data, scales, topk_idx, topk_weights)

        def send() -> tuple[Tokens, EPHandle]:
            layout: Layout = "grouped" if do_expand else "flat"
            dispatch = Dispatch(channel, sent, experts, budget, layout, alignment, do_zero_padding)
            syncs = do_cpu_sync is None or do_cpu_sync
            if len(topk_idx) > tokens:
                raise InvalidArgumentError(
                    f"there are {len(topk_idx)} tokens, but num_max_tokens_per_rank is {tokens}"
                )
            counts_first = self._counts_first(sent, tokens, experts)
            if not syncs:
                got, route = dispatch.run_bounded(tokens, None, counts_first)
                came = self.num_ranks * route.handle.max_tokens
            else:
                got, route = dispatch.run_exact() if counts_first else dispatch.run_and_cut(tokens)
                came = sum(sum(counts.rank_rows) for counts in dispatch.counts)
            expert_rows = aligned(dispatch.expert_rows(), alignment)
            return got, EPHandle(
                route,
                self.rank_idx,
                None if do_handle_copy else topk_idx,
                do_expand=bool(do_expand),
                num_experts=experts,
                expert_alignment=alignment,
                num_max_tokens_per_rank=tokens,
                num_sms=num_sms or self.get_theoretical_num_sms(experts, route.top_k),
                num_recv_tokens=came,
                num_expanded_tokens=route.rows if do_expand else sum(expert_rows),
                num_recv_tokens_per_expert_list=expert_rows,
            )

        def call() -> tuple[Any, ...]:
            wait_for(previous_event_before_epilogue)
            with channel.lock:
                if handle is None:
                    got, made = send()
                else:
                    got, made = handle.route.send(channel, sent, budget, do_zero_padding), handle
            if statistics is not None:
                self._channel.add_to(statistics, made.route.expert_rows())
            if use_tma_aligned_col_major_sf and scales is not None:
                got = got._replace(scales=_column_major(got.scales))
            return got.payload(), got.ids, got.weights, made

        inputs = data, scales, topk_idx, topk_weights, statistics, handle
        results, event = self._overlap.run(call, inputs, previous_event, async_with_compute_stream)
        if handle is None:
            results[-1].event = EventOverlap(event.event)
        return (*results, event)

    @collective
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
        channel, budget = self._channel, self._budget(num_sms)
        _check_handle(handle)
        is_spread = topk_weights is not None and handle.do_expand
        if is_spread and tuple(topk_weights.shape) != (handle.route.rows,):
            raise InvalidArgumentError(
                f"topk_weights has shape {list(topk_weights.shape)}, not [{handle.route.rows}]"
            )

        def call() -> tuple[Any, Any]:
            wait_for(previous_event_before_epilogue)
            weights = handle.spread_weights(topk_weights) if is_spread else topk_weights
            return combine_with_weights(channel, handle.route, x, weights, bias, budget)

        inputs = x, handle, topk_weights, tuple(bias) if isinstance(bias, list) else bias
        results, event = self._overlap.run(call, inputs, previous_event, async_with_compute_stream)
        return (*results, event)

    def _budget(self, num_sms: int) -> int:
        return self._channel.sm_budget(num_sms or (0 if self.prefer_overlap_with_compute else 64))

    def _counts_first(self, sent: Tokens, most: int, experts: int) -> bool:
        """The same on every rank, whether or not it waits for counts, and whatever its layout."""
        top_k = sent.ids.shape[-1]
        rows = self.num_ranks * most * min(top_k, -(-experts // self.num_ranks))
        is_large = rows * sent.x.shape[-1] * sent.x.element_size() > _SMALL_BYTES
        return bool(is_large or most > self._channel.most_tokens(top_k))


_joining.refuse(
    ElasticBuffer,
    _HOME,
    "commd only dispatches and combines; COMMD_DISABLE=deep_ep leaves all to DeepEP",
    *("engram_write", "engram_fetch", "get_engram_storage_size_hint"),
    *("pp_set_config", "pp_send", "pp_recv", "get_pp_buffer_size_hint"),
    *("create_agrs_session", "destroy_agrs_session", "agrs_new_session", "agrs_set_config"),
    *("agrs_get_inplace_tensor", "all_gather"),
    *("get_agrs_num_max_session_bytes", "get_agrs_buffer_size_hint"),
)


def _size_hint(rows: int, hidden: int, top_k: int) -> int:
    return round_up(max(rows * (2 * hidden + 8 * top_k), 1), 2 * _settings.MIB)


def _check_handle(handle: object) -> None:
    if not isinstance(handle, EPHandle):
        raise InvalidArgumentError("handle is not one that commd's ElasticBuffer returned")


def _column_major(scales: Any) -> Any:
    """Each column starts on a 16-byte boundary."""
    rows, columns = scales.shape
    padded = scales.new_empty([columns, round_up(rows, 16 // scales.element_size())])
    padded[:, :rows] = scales.T
    return padded[:, :rows].T
