"""FlashInfer's one-sided all-to-all, as `flashinfer.moe_ep` makes it."""

import importlib
import math
import weakref
from typing import Any

from commd import _refusals
from commd._groups import members_of
from commd._native import max_pushed_choices
from commd._outputs import Empty, Outputs, Sizes
from commd.compat import _settings
from commd.compat._arena import ALIGNMENT, aligned_bytes
from commd.compat._channel import Channel, row_bytes
from commd.compat._fallback import Offer
from commd.compat._reducer import PDL
from commd.compat._takeover import FLASHINFER_MOE_EP, extend, replaced
from commd.dispatched import Handle
from commd.errors import ConflictError, InvalidArgumentError, UnavailableError

__all__ = ["create_communication"]

_BACKEND = "nvlink_one_sided"
# Each asks for something that commd lacks.
_OPTIONS = ("eplb_stats_num_experts", "enable_rank_mask", "use_low_precision_combine")

_collective = _refusals.collective(lambda given: given[0]._channel.buffer)


def create_communication(bootstrap: Any, params: Any, backend: Any, **options: Any) -> Any:
    def create_own() -> Any:
        own = replaced[FLASHINFER_MOE_EP, "create_communication"]
        return own(bootstrap, params, backend, **options)

    if getattr(backend, "backend_name", backend) != _BACKEND:
        return create_own()
    theirs = importlib.import_module(FLASHINFER_MOE_EP)
    config = options.get("config") if isinstance(backend, str) else backend
    config = config or theirs.NVLinkOneSidedConfig()
    lacking = [name for name in _OPTIONS if getattr(config, name, None)]
    lacking += ["an invalid_expert_id other than -1"] * (params.invalid_expert_id != -1)
    group = bootstrap.process_group or importlib.import_module("torch.distributed").group.WORLD
    offer = Offer(members_of(group), "FlashInfer's one-sided all-to-all", lambda: True)
    kind = extend(theirs.NVLinkOneSidedAlltoAll, _OneSided)
    made = offer.take(
        lambda offer: kind(offer, bootstrap, params, config),
        f"commd does not have {lacking[0]}" if lacking else None,
    )
    return made or create_own()


class _OneSided:
    """In front of FlashInfer's class, which it never initialises. As there, received rows and the
    combine's input are views of memory that the next step uses again."""

    def __init__(self, offer: Offer, bootstrap: Any, params: Any, config: Any) -> None:
        self.bootstrap, self.params, self.config = bootstrap, params, config
        self.ep_rank, self.ep_size = offer.peers.rank, offer.peers.world_size
        self.num_local_experts = params.num_experts // self.ep_size
        # A larger dispatch is pulled, and gains nothing from the arena.
        pushed_tokens = min(params.max_tokens_per_rank, max_pushed_choices // params.top_k)
        token_bytes = params.dispatch_bytes_per_token + config.extra_payload_bytes_per_token
        received = [self.ep_size * pushed_tokens * token_bytes + ALIGNMENT]
        results = [self.ep_size * params.max_tokens_per_rank * params.hidden_size * 2]
        self._channel = channel = Channel(
            offer,
            "torch",
            arena_bytes=aligned_bytes(received, "uint8") + aligned_bytes(results, "uint8"),
            timeout=_settings.unless_set("COMMD_TIMEOUT", config.timeout_sec),
        )
        weakref.finalize(self, channel.buffer.close)
        if params.max_tokens_per_rank > (most := channel.most_tokens(params.top_k)):
            channel.buffer.close()
            raise UnavailableError(f"commd takes at most {most} tokens of top {params.top_k}")
        with channel.library.inference_mode(False):
            self._received = channel.buffer.empty(received, "uint8", framework="torch")
            self._results = channel.buffer.empty(results, "uint8", framework="torch")
        self._result_type = importlib.import_module(FLASHINFER_MOE_EP).MoEEpDispatchResult
        self._handle: Handle | None = None
        offer.announce(channel.buffer, "every call")

    @_collective
    def dispatch(
        self,
        hidden_states: Any,
        topk_ids: Any,
        topk_weights: Any = None,
        *,
        hidden_states_scale: Any = None,
        runtime_max_tokens_per_rank: int | None = None,
        eplb_local_stats: Any = None,
        active_rank_mask: Any = None,
    ) -> Any:
        _refuse(eplb_local_stats=eplb_local_stats, active_rank_mask=active_rank_mask)
        params, torch = self.params, self._channel.library.module
        most = params.max_tokens_per_rank
        tokens = most if runtime_max_tokens_per_rank is None else runtime_max_tokens_per_rank
        if not 0 < tokens <= most:
            raise InvalidArgumentError(f"runtime_max_tokens_per_rank {tokens} is not in 1..{most}")
        # Weights of another dtype travel as they are.
        are_extra = topk_weights is not None and topk_weights.dtype != torch.float32
        rows = self.ep_size * tokens
        got = self._channel.fit(tokens, rows, row_bytes(hidden_states), params.top_k)._dispatch(
            hidden_states,
            topk_ids.to(torch.int32),
            None if are_extra else topk_weights,
            ("rank_major", tokens, 1, None),
            scales=hidden_states_scale,
            extras=[topk_weights] if are_extra else (),
            pdl=PDL,
            num_experts=params.num_experts,
            make=self._make_outputs,
        )
        self._handle = got.handle
        weights = got.extras[0] if are_extra else got.topk_weights
        return self._result_type(got.x, got.topk_idx, weights, tokens, got.scales)

    def get_combine_input_buffer(self, dtype: Any) -> Any:
        shape = self.ep_size * self._need_handle().max_tokens, self.params.hidden_size
        view = _view(self._results, 0, (shape, dtype))
        if view is None:
            raise InvalidArgumentError(f"the combine's input has no room for {dtype}")
        return view

    @_collective
    def combine(
        self, expert_output: Any, *, output: Any = None, active_rank_mask: Any = None
    ) -> Any:
        _refuse(active_rank_mask=active_rank_mask)
        handle, x = self._need_handle(), expert_output.flatten(0, -2)
        buffer = self._channel.fit(handle.max_tokens, len(x), row_bytes(x), self.params.top_k)
        output = buffer.combine(x, handle, out=output, pdl=PDL)
        self._handle = None
        return output

    def checkpoint_prepare(self) -> None:
        self._channel.buffer.checkpoint_prepare()

    def checkpoint_restore(self, comm_backend: Any) -> None:
        self._channel.buffer.checkpoint_restore(group=comm_backend)

    def destroy(self) -> None:
        self._channel.buffer.close()
        self._received = self._results = self._handle = None

    def _need_handle(self) -> Handle:
        if self._handle is None:
            raise ConflictError("the one-sided all-to-all has no dispatch to combine")
        return self._handle

    def _make_outputs(self, wanted: Outputs, empty: Empty) -> Outputs:
        """With one dimension of rows."""
        used = 0

        def make(sizes: Sizes | None, is_plane: bool = False) -> Any:
            nonlocal used
            if sizes is None:
                return None
            sizes = (sizes[0][0] * sizes[0][1], *sizes[0][2:]), sizes[1]
            view = _view(self._received, used, sizes) if is_plane else None
            if view is None:
                return empty(*sizes)
            used += aligned_bytes([view.nbytes], "uint8")
            return view

        return Outputs(
            make(wanted.x, True),
            make(wanted.scales, True),
            empty(*wanted.words),
            make(wanted.topk_idx),
            make(wanted.topk_weights),
            None,
            [make(extra, True) for extra in wanted.extras],
        )


def _view(memory: Any, start: int, sizes: Sizes) -> Any:
    """None if it does not fit."""
    shape, dtype = sizes
    end = start + math.prod(shape) * dtype.itemsize
    return memory[start:end].view(dtype).view(shape) if end <= len(memory) else None


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InvalidArgumentError(f"{name} was given, but the config did not ask for it")
