"""FlashInfer's unified all-reduce API."""

import functools
import math
from collections.abc import Callable
from typing import Any

from commd import _frameworks
from commd._arguments import choice, dtype_name
from commd._native import max_hidden
from commd.compat import _settings, _switch
from commd.compat._custom_sums import EngineClass
from commd.compat._fallback import Offer, log
from commd.compat._fusion import (
    LEFT_PATTERNS,
    AllReduceFusionPattern,
    fuse,
    fuse_experts,
    split_factor,
)
from commd.compat._reducer import Reducer, workspace_call
from commd.compat._takeover import FLASHINFER, extend, original, owner_of_foreign, replaced
from commd.compat._workspaces import make_metadata, make_table, offer_workspace
from commd.errors import InvalidArgumentError, UnavailableError

_CREATE = "create_allreduce_fusion_workspace"


class _Lifetime(EngineClass):  # type: ignore[misc]
    """In front of a workspace's own class."""

    def checkpoint_prepare(self) -> None:
        self.commd_reducer.buffer.checkpoint_prepare()
        super().checkpoint_prepare()

    def checkpoint_restore(self, comm_backend: Any = None) -> None:
        super().checkpoint_restore(comm_backend)
        self.commd_reducer.buffer.checkpoint_restore(group=comm_backend)

    def destroy(self) -> None:
        self.commd_reducer.buffer.close()
        super().destroy()


class Workspace:
    """Where there is no multicast to use, FlashInfer's own is made only if a call needs it."""

    mc_ptr = 0

    def __init__(self, offer: Offer, reducer: Reducer, arguments: dict[str, Any]) -> None:
        self.rank, self.world_size = offer.peers.rank, offer.peers.world_size
        self.backend = "mnnvl" if arguments["backend"] == "mnnvl" else "trtllm"
        self.workspace_tensor = make_table(offer, reducer)
        self.ipc_handles, self.mem_handles = [[0] * self.world_size] * 3, list[Any]()
        sizes = arguments["max_token_num"], arguments["hidden_dim"]
        is_fp32 = dtype_name(arguments["dtype"] or "bfloat16") == "float32"
        self.metadata = make_metadata(reducer, *sizes, is_fp32)
        self._most_values = math.prod(sizes)
        self._given_bytes = _settings.given_bytes()
        self._arguments = arguments
        self._own: Any = None

    def is_buffer_size_sufficient(
        self, tp_size: int, num_tokens: int, hidden_dim: int, dtype: Any, use_oneshot: Any = None
    ) -> bool:
        """Any size would work, but an engine decides by this what it leaves to NCCL."""
        values = num_tokens * hidden_dim
        fits = values <= self._most_values or 2 * values <= self._given_bytes
        return fits and tp_size == self.world_size and hidden_dim <= max_hidden

    def checkpoint_prepare(self) -> None:
        if self._own is not None:
            self._own.checkpoint_prepare()

    def checkpoint_restore(self, comm_backend: Any = None) -> None:
        if self._own is not None:
            self._own.checkpoint_restore(comm_backend)

    def destroy(self) -> None:
        if self._own is not None:
            self._own.destroy()

    def own(self, pattern: int) -> Any:
        if self._own is None:
            create = original(FLASHINFER, _CREATE)
            if create is None:
                raise InvalidArgumentError(
                    f"commd has no kernel for pattern {pattern}, and FlashInfer is not there"
                )
            self._own = create(**self._arguments)
        return self._own


def create_allreduce_fusion_workspace(
    backend: str = "auto",
    world_size: int | None = None,
    rank: int | None = None,
    max_token_num: int | None = None,
    hidden_dim: int | None = None,
    dtype: Any = None,
    gpus_per_node: int | None = None,
    comm_backend: Any = None,
    force_oneshot_support: bool = False,
    group: Any = None,
    **options: Any,
) -> Any:
    """`options` are for FlashInfer's own backends, as those of "mnnvl-cutedsl"."""
    arguments = {name: value for name, value in locals().items() if name != "options"}
    if options.pop("use_fp32_lamport", False) and dtype is None:  # SGLang's word for it.
        arguments["dtype"] = _frameworks.named("torch").dtype("float32")
    options = {name: value for name, value in options.items() if value is not None}

    def serve(offer: Offer) -> Any:
        if backend == "mnnvl-cutedsl" or options:
            what = f"the option {min(options)}" if options else f"the backend {backend}"
            raise UnavailableError(f"commd does not have {what}")
        choice("backend", backend, ("auto", "trtllm", "mnnvl"))
        if max_token_num is None or hidden_dim is None:
            raise InvalidArgumentError("a workspace needs max_token_num and hidden_dim")
        reducer = Reducer(offer, max_token_num, hidden_dim, arguments["dtype"] or "bfloat16")
        create = replaced.get((FLASHINFER, _CREATE))
        workspace = None
        if create is not None and backend != "trtllm":
            workspace = _on_multicast(offer, reducer, functools.partial(create, **arguments))
        shares = workspace is not None
        workspace = workspace or Workspace(offer, reducer, arguments)
        _switch.attach(offer, reducer, workspace, shares)
        base: type = type(workspace)
        workspace.__class__ = extend(base, _Lifetime)
        return workspace

    served = offer_workspace(_CREATE, group, comm_backend, rank, world_size).take(serve)
    return served or owner_of_foreign(FLASHINFER, _CREATE, "the group")(**arguments, **options)


def _on_multicast(offer: Offer, reducer: Reducer, create: Callable[[], Any]) -> Any:
    """FlashInfer's own workspace, if it has a multicast address on every rank."""
    probe = original(f"{FLASHINFER}.mnnvl", "is_multicast_supported")
    buffer = reducer.buffer
    is_supported = probe is not None and not buffer._native.shares_gpu and probe(buffer.device)
    if not all(offer.peers.gather(bool(is_supported))):
        return None
    workspace = None
    try:
        workspace = create()
    except Exception as error:
        log(f"FlashInfer cannot make its own workspace, so none has a multicast address: {error}")
    if all(offer.peers.gather(bool(getattr(workspace, "mc_ptr", 0)))):
        return workspace
    if workspace is not None:
        workspace.destroy()
    return None


@workspace_call
def allreduce_fusion(
    input: Any,
    workspace: Any,
    pattern: int,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
    output: Any = None,
    residual_out: Any = None,
    norm_out: Any = None,
    quant_out: Any = None,
    scale_out: Any = None,
    residual_in: Any = None,
    rms_gamma: Any = None,
    rms_eps: float = 1e-6,
    scale_factor: Any = None,
    layout_code: int | None = None,
    use_oneshot: bool | None = None,
    fp32_acc: bool = False,
    moe_reduction_device_num_experts: int | None = None,
    moe_reduction_scale_input: Any = None,
    moe_reduction_active_experts_token_input: Any = None,
    moe_reduction_token_input: Any = None,
    expanded_idx_to_permuted_idx: Any = None,
    expert_scale_factor: Any = None,
    shared_expert_output: Any = None,
    block_quant_group_size: int | None = None,
    weight_bias: float = 0.0,
    *,
    moe_finalize_backend: str = "trtllm",
) -> Any:
    if (
        pattern in LEFT_PATTERNS
        or not _switch.serves(workspace, input)
        or (
            getattr(workspace, "mc_ptr", None)
            and _omits(pattern, quant_out, scale_factor, scale_out, norm_out)
        )
    ):
        return _pass_on(dict(locals()))
    key = workspace.commd_key
    if (
        not hasattr(input, "shape")
        and pattern != AllReduceFusionPattern.kMoEReductionARResidualRMSNorm
    ):
        raise InvalidArgumentError(f"input is a {type(input).__name__}, not a tensor")
    norm = residual_in, rms_gamma, rms_eps, weight_bias
    scale = *split_factor(scale_factor), layout_code
    if pattern == AllReduceFusionPattern.kMoEReductionARResidualRMSNorm:
        outputs = output, residual_out, norm_out, quant_out, scale_out
        rows = moe_reduction_active_experts_token_input, None, moe_reduction_device_num_experts
        weights = moe_reduction_scale_input, moe_reduction_token_input, None
        given = [t for t in (norm_out, quant_out, residual_out, output) if t is not None]
        if not given:
            raise InvalidArgumentError(f"pattern {pattern} needs an output")
        fuse_experts(key, *rows, *weights, *norm, *scale, *outputs)
        return given[0]

    finalizes = pattern == AllReduceFusionPattern.kMoEFinalizeARResidualRMSNorm
    if pattern == AllReduceFusionPattern.kAllReduce and output is None:
        output = input.new_empty(input.shape)
    elif norm_out is None and residual_in is not None and (finalizes or pattern == 1):
        norm_out = residual_in.new_empty(residual_in.shape)
    if finalizes:
        if expanded_idx_to_permuted_idx is None:
            raise InvalidArgumentError(f"pattern {pattern} needs expanded_idx_to_permuted_idx")
        experts = expanded_idx_to_permuted_idx, None, expert_scale_factor, shared_expert_output
        outputs = None, residual_out, norm_out, quant_out, scale_out
        fuse_experts(key, input, *experts, None, *norm, *scale, *outputs)
        return norm_out

    outputs = output, residual_out, norm_out, quant_out, scale_out
    early = launch_with_pdl and not trigger_completion_at_end
    hidden = input.shape[-1]
    fuse(key, pattern, input, hidden, *norm, *scale, block_quant_group_size, *outputs, early)
    if pattern == AllReduceFusionPattern.kAllReduce:
        return output
    return (
        quant_out
        if norm_out is None or (workspace.backend == "mnnvl" and pattern != 1)
        else norm_out
    )


def _omits(pattern: int, codes: Any, factor: Any, scales: Any, normed: Any) -> bool:
    """Whether the call counts on the "mnnvl" backend to make an output or to assume a scale."""
    needed = {
        2: [codes, factor],
        3: [codes, scales],
        4: [codes, factor, normed],
        5: [codes, scales, normed],
    }
    return any(value is None for value in needed.get(pattern, []))


def _pass_on(arguments: dict[str, Any]) -> Any:
    workspace = arguments["workspace"]
    if workspace is None:
        raise InvalidArgumentError("allreduce_fusion: workspace is None")
    if isinstance(workspace, Workspace):
        arguments["workspace"] = workspace.own(arguments["pattern"])
    if arguments["moe_finalize_backend"] == "trtllm":  # Older releases have no such argument.
        del arguments["moe_finalize_backend"]
    return owner_of_foreign(FLASHINFER, "allreduce_fusion", "workspace")(**arguments)
