"""Prefill and decode over one buffer, which a worker can give up and make again."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from commd._arguments import Quantisation, Role, choice
from commd._groups import ALONE, members_of
from commd._peers import Peers
from commd._refusals import collective
from commd.dispatched import Dispatched
from commd.errors import ConflictError, InvalidArgumentError
from commd.moe.configs import LayerConfig
from commd.moe_buffer import MoeBuffer
from commd.routing import route_grouped, route_softmax

Phase = Literal["prefill", "decode"]

_collective = collective(lambda given: given[0]._owner.buffer)


@dataclass(frozen=True)
class Router:
    """A layer's way of choosing experts. The fields are those of `commd.route_grouped`."""

    method: Literal["softmax", "noaux_tc"] = "softmax"
    bias: Any = None
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0
    replicas: Any = None
    replica_counts: Any = None
    loads: Any = None


class ExpertParallel:
    """All ranks of `group` make one together. None is this process alone.

    A decode step has at most `decode_max_tokens` on each rank; by default, the layer's.
    """

    def __init__(
        self,
        group: Any,
        layer: LayerConfig,
        role: Role = "mixed",
        *,
        decode_max_tokens: int | None = None,
    ) -> None:
        choice("role", role, get_args(Role))
        self.layer, self.role = layer, role
        self.decode_max_tokens = decode_max_tokens or layer.max_tokens
        self._peers = Peers(ALONE if group is None else members_of(group))
        self._buffer: MoeBuffer | None = None
        self.recreate()

    @property
    def buffer(self) -> MoeBuffer:
        if self._buffer is None:
            raise ConflictError("the MoE buffer has been cleared; call recreate()")
        return self._buffer

    def runner(self, phase: Phase) -> "PrefillRunner | DecodeRunner":
        """Returns the calls for a phase. Raises InvalidArgumentError if the role lacks it."""
        choice("phase", phase, ("prefill", "decode"))
        if self.role not in ("mixed", phase):
            raise InvalidArgumentError(f"a worker in the {self.role} role has no {phase} phase")
        return PrefillRunner(self) if phase == "prefill" else DecodeRunner(self)

    def clear(self) -> None:
        """Frees the memory. Unlike `buffer.suspend()`, this spoils captured graphs."""
        if self._buffer is not None:
            self._buffer.close()
            self._buffer = None

    def recreate(self) -> None:
        """Frees any buffer, and joins a new one. All ranks call it.

        The errors are those of `Client.moe_buffer`.
        """
        self.clear()
        layer = self.layer
        prefill_tokens = 0 if self.role == "decode" else layer.max_tokens
        decode_tokens = 0 if self.role == "prefill" else self.decode_max_tokens
        self._buffer = self._peers.client().moe_buffer(
            self._peers.new_name(self.role),
            max_tokens=max(prefill_tokens, decode_tokens),
            hidden=layer.hidden,
            dtype=layer.dtype,
            num_experts=layer.num_experts,
            top_k=layer.top_k,
            role=self.role,
            **self._peers.options(),
        )


class _Runner:
    def __init__(self, owner: ExpertParallel) -> None:
        self._owner = owner

    def select(self, logits: Any, router: Router | None = None) -> tuple[Any, ...]:
        """Returns `(topk_idx, topk_weights)`, chosen by `router` or else by softmax.

        `logits` is float32 [tokens, experts]. Raises InvalidArgumentError if it does not fit the
        layer.
        """
        if not isinstance(router, Router | None):
            raise InvalidArgumentError(f"router is a {type(router).__name__}, not a Router")
        options = dict(vars(router or Router()))
        experts = self._owner.layer.num_experts
        if options["replicas"] is None and list(getattr(logits, "shape", [experts]))[-1:] != [
            experts
        ]:
            raise InvalidArgumentError(
                f"logits has shape {list(logits.shape)}, for {experts} experts"
            )
        method = options.pop("method")
        if choice("method", method, ("softmax", "noaux_tc")) == 1:
            return route_grouped(logits, self._owner.layer.top_k, **options)
        for name in ("groups", "kept_groups", "scale"):
            if options.pop(name) != 1:
                raise InvalidArgumentError(f"{name} is only for the noaux_tc method")
        return route_softmax(logits, self._owner.layer.top_k, **options)


class PrefillRunner(_Runner):
    @_collective
    def dispatch(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        *,
        scales: Any = None,
        quantise: Quantisation | None = None,
    ) -> Dispatched:
        """Exactly a row for each token that has an expert here. It waits for the GPU.

        The arguments, result and errors are those of `MoeBuffer.dispatch`.
        """
        return self._owner.buffer.dispatch(
            x, topk_idx, topk_weights, rows="exact", scales=scales, quantise=quantise
        )

    @_collective
    def combine(self, expert_output: Any, dispatched: Dispatched) -> Any:
        """Returns each token's sum, as [tokens, hidden].

        `expert_output` has a row for each of `dispatched`, to which the experts have applied the
        weights. The errors are those of `MoeBuffer.combine`.
        """
        return self._owner.buffer.combine(expert_output, dispatched.handle)


class DecodeRunner(_Runner):
    @_collective
    def dispatch(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        *,
        quantise: Quantisation | None = None,
        factors: Any = None,
        hook: bool = False,
    ) -> Dispatched:
        """Rows by expert, in fixed shapes, so it can be captured.

        The arguments, result and errors are those of `MoeBuffer.dispatch`.
        """
        return self._owner.buffer.dispatch(
            x,
            topk_idx,
            topk_weights,
            layout="batched",
            max_tokens=self._owner.decode_max_tokens,
            quantise=quantise,
            factors=factors,
            hook=hook,
        )

    @_collective
    def combine(self, expert_output: Any, dispatched: Dispatched, *, hook: bool = False) -> Any:
        """Returns each token's weighted sum, as [tokens, hidden]; with `hook`, that and the hook.

        `expert_output` has a row for each of `dispatched`. The errors are those of
        `MoeBuffer.combine`.
        """
        return self._owner.buffer.combine(expert_output, dispatched.handle, "dispatched", hook=hook)
