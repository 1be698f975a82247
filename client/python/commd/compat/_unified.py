"""FlashInfer's unified all-reduce API."""

from typing import Any

from commd import _frameworks
from commd._arguments import choice
from commd._native import max_hidden
from commd._peers import Peers
from commd.compat._fusion import AllReduceFusionPattern, fuse, fuse_experts, split_factor
from commd.compat._reducer import Reducer, workspace_call
from commd.compat._takeover import FLASHINFER, fallback_for, owner_of_foreign
from commd.compat._workspaces import join, make_table
from commd.errors import InvalidArgumentError


class Workspace:
    """Made by `create_allreduce_fusion_workspace`."""

    backend = "trtllm"

    def __init__(self, peers: Peers, max_tokens: int, hidden: int, dtype: Any) -> None:
        self.rank, self.world_size = peers.rank, peers.world_size
        self._reducer = Reducer(peers, "FlashInfer's fused all-reduce", max_tokens, hidden, dtype)
        self.commd_key = self._reducer.key
        self.workspace_tensor = make_table(peers, self._reducer)

    def is_buffer_size_sufficient(
        self, tp_size: int, num_tokens: int, hidden_dim: int, dtype: Any, use_oneshot: Any = None
    ) -> bool:
        return tp_size == self.world_size and hidden_dim <= max_hidden

    def checkpoint_prepare(self) -> None:
        self._reducer.buffer.suspend()

    def checkpoint_restore(self, comm_backend: Any = None) -> None:
        self._reducer.buffer.resume()

    def destroy(self) -> None:
        self._reducer.buffer.close()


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
) -> Any:
    arguments = dict(locals())
    peers = join(group, comm_backend, rank, world_size)
    if original := fallback_for(peers, FLASHINFER, "create_allreduce_fusion_workspace"):
        return original(**arguments)
    choice("backend", backend, ("auto", "trtllm", "mnnvl"))
    if backend == "mnnvl":
        raise InvalidArgumentError(
            f"backend {backend!r} is not supported: commd gives no multicast address; "
            "ask for 'auto' or 'trtllm'"
        )
    if max_token_num is None or hidden_dim is None:
        raise InvalidArgumentError("a workspace needs max_token_num and hidden_dim")
    return Workspace(peers, max_token_num, hidden_dim, "bfloat16" if dtype is None else dtype)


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
) -> Any:
    if not isinstance(workspace, Workspace):
        if workspace is None:
            raise InvalidArgumentError("allreduce_fusion: workspace is None")
        arguments = dict(locals())
        return owner_of_foreign(FLASHINFER, "allreduce_fusion", "workspace")(**arguments)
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
        output = _frameworks.empty_like(input)
    elif norm_out is None and residual_in is not None and (finalizes or pattern == 1):
        norm_out = _frameworks.empty_like(residual_in)
    if finalizes:
        if expanded_idx_to_permuted_idx is None:
            raise InvalidArgumentError(f"pattern {pattern} needs expanded_idx_to_permuted_idx")
        experts = expanded_idx_to_permuted_idx, None, expert_scale_factor, shared_expert_output
        outputs = None, residual_out, norm_out, quant_out, scale_out
        fuse_experts(key, input, *experts, None, *norm, *scale, *outputs)
        return norm_out

    outputs = output, residual_out, norm_out, quant_out, scale_out
    options = use_oneshot, launch_with_pdl and not trigger_completion_at_end
    hidden = input.shape[-1]
    fuse(key, pattern, input, hidden, *norm, *scale, block_quant_group_size, *outputs, *options)
    if pattern == AllReduceFusionPattern.kAllReduce:
        return output
    return quant_out if norm_out is None else norm_out
