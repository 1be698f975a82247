"""In place of `vllm.models.beam.nvidia.allreduce`."""

from typing import Any

from commd import _frameworks
from commd._groups import Members, members_of
from commd.compat import _settings, _switch
from commd.compat._custom_ops import custom_op
from commd.compat._fallback import Offer
from commd.compat._reducer import PDL, Reducer, buffer_of, workspace_call
from commd.compat._takeover import BEAM, owner_of_foreign, replaced
from commd.stages import ExpertRows, Norm

__all__ = [
    "BeamAllReduceWorkspace",
    "beam_allreduce_norm_residual_norm",
    "beam_finalize_allreduce_norm_residual_norm",
]

_KIB = 1024


class BeamAllReduceWorkspace:
    """The cut-offs are Beam's, for the model's own choices. commd does not use them."""

    all_gather = None
    moe_gather_oneshot_max_tokens = 1
    moe_gather_separate_norm_min_tokens = None

    @classmethod
    def create(
        cls, group: Any, hidden_size: int, max_tokens: int, dtype: Any, *, device_group: Any = None
    ) -> Any:
        """None sends the model to its plain all-reduce, as it does if there is only one rank."""
        members = members_of(group)
        if members.world_size == 1:
            return None
        own_class, own, objection = replaced.get((BEAM, "BeamAllReduceWorkspace")), None, None
        if own_class is not None:
            options = {} if device_group is None else {"device_group": device_group}
            own = own_class.create(group, hidden_size, max_tokens, dtype, **options)
            on_gpu = _frameworks.named(members.framework).uses_gpu()
            if own is None and on_gpu and not _settings.given_bytes():
                objection = "the model turns its kernel off for this group; see COMMD_MAX_MIB"

        def serve(offer: Offer) -> Any:
            reducer = Reducer(offer, max_tokens, hidden_size, dtype)
            workspace = own or cls(members, hidden_size, max_tokens, device_group)
            _switch.attach(offer, reducer, workspace, shares=own is not None)
            return workspace

        return Offer(members, "Beam's all-reduce", lambda: own_class).take(serve, objection) or own

    def __init__(
        self, members: Members, hidden_size: int, max_tokens: int, device_group: Any
    ) -> None:
        self.world_size, self.rank = members.world_size, members.rank
        self.hidden_size, self.max_tokens = hidden_size, max_tokens
        self.device_group = device_group
        row_bytes = 2 * hidden_size
        round_bytes = self.world_size * row_bytes
        # Two slots, which stop growing at 30 MiB.
        self.allocation_bytes = 2 * min(
            max_tokens * row_bytes * min(self.world_size - 1, 2), 30 * _KIB**2
        )
        self.oneshot_max_tokens = 1024 * _KIB // round_bytes
        self.small_batch_max_tokens = 3200 * _KIB // round_bytes
        self.ep_finalize_oneshot_max_tokens = 2560 * _KIB // round_bytes
        self.ep_finalize_max_tokens = 640 * _KIB**2 // row_bytes
        self.separate_norm_min_tokens = -(-10 * _KIB**2 * self.world_size // row_bytes)


@workspace_call
def beam_allreduce_norm_residual_norm(
    x: Any,
    residual: Any,
    post_weight: Any,
    post_eps: float | None,
    next_weight: Any,
    next_eps: float | None,
    scales: tuple[float, float] | None,
    workspace: Any,
) -> Any:
    """Returns the new residual, and its norm or None. An eps, not a weight, turns a norm on."""
    norms = post_weight, post_eps, next_weight, next_eps, scales
    if not _switch.serves(workspace, residual):
        original = owner_of_foreign(BEAM, "beam_allreduce_norm_residual_norm", "workspace")
        return original(x, residual, *norms, workspace)
    return _run(workspace, (x, None, None, 1.0), residual, *norms)


@workspace_call
def beam_finalize_allreduce_norm_residual_norm(
    x: Any,
    residual: Any,
    post_weight: Any,
    post_eps: float | None,
    next_weight: Any,
    next_eps: float | None,
    scales: tuple[float, float] | None,
    workspace: Any,
    routed_scale: float,
    *,
    oneshot_max_tokens: int = 0,
) -> Any:
    """The same for experts' rows that have not been finalized."""
    norms = post_weight, post_eps, next_weight, next_eps, scales
    if not _switch.serves(workspace, residual):
        original = owner_of_foreign(BEAM, "beam_finalize_allreduce_norm_residual_norm", "workspace")
        options = {"oneshot_max_tokens": oneshot_max_tokens} if oneshot_max_tokens else {}
        return original(x, residual, *norms, workspace, routed_scale, **options)
    rows = x.gemm2_permuted, x.expanded_idx_to_permuted_idx, x.expert_weights, routed_scale
    return _run(workspace, rows, residual, *norms)


def _run(
    workspace: Any,
    source: tuple[Any, Any, Any, float],
    residual: Any,
    post_weight: Any,
    post_eps: float | None,
    next_weight: Any,
    next_eps: float | None,
    scales: tuple[float, float] | None,
) -> tuple[Any, Any]:
    hidden = residual.new_empty(residual.shape)
    normed = None if next_eps is None else residual.new_empty(residual.shape)
    norms = post_weight, post_eps, next_weight, next_eps
    _sandwich(workspace.commd_key, *source, residual, *norms, scales, hidden, normed)
    return hidden, normed


@custom_op(
    "all_reduce_sandwich",
    "str key, Tensor x, Tensor? row_map, Tensor? weights, float routed_scale, Tensor residual, "
    "Tensor? post_weight, float? post_eps, Tensor? next_weight, float? next_eps, float[]? scales, "
    "Tensor(a!) hidden, Tensor(b!)? normed",
)
def _sandwich(
    key: str,
    x: Any,
    row_map: Any,
    weights: Any,
    routed_scale: float,
    residual: Any,
    post_weight: Any,
    post_eps: float | None,
    next_weight: Any,
    next_eps: float | None,
    scales: Any,
    hidden: Any,
    normed: Any,
) -> None:
    buffer_of(key).all_reduce_sandwich(
        x if row_map is None else ExpertRows(x, row_map, weights, None, routed_scale),
        residual,
        post_norm=None if post_eps is None else Norm(post_weight, post_eps),
        scales=scales,
        next_norm=None if next_eps is None else Norm(next_weight, next_eps),
        out=normed,
        residual_out=hidden,
        pdl=PDL,
    )
