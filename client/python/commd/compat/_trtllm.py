"""FlashInfer's `trtllm_` calls."""

import math
from typing import Any

from commd.compat._fallback import Offer
from commd.compat._fusion import fuse, fuse_experts, split_factor
from commd.compat._reducer import Reducer, workspace_call
from commd.compat._takeover import FLASHINFER, owner_of_foreign
from commd.compat._workspaces import make_metadata, make_table, offer_workspace
from commd.errors import InvalidArgumentError


class _Handles(list[list[int]]):
    """In place of the peers' addresses, which no caller may use."""

    reducer: Reducer


def trtllm_create_ipc_workspace_for_all_reduce_fusion(
    tp_rank: int,
    tp_size: int,
    max_token_num: int,
    hidden_dim: int,
    use_fp32_lamport: bool = False,
    group: Any = None,
    create_metadata: bool = False,
    comm_backend: Any = None,
    use_symm_dev_mem: bool = False,
) -> Any:
    arguments = dict(locals())
    name = "trtllm_create_ipc_workspace_for_all_reduce_fusion"

    def serve(offer: Offer) -> tuple[Any, ...]:
        dtype = "float32" if use_fp32_lamport else "bfloat16"
        handles = _Handles([0] * tp_size for _ in range(3))
        handles.reducer = reducer = Reducer(offer, max_token_num, hidden_dim, dtype)
        offer.announce(reducer.buffer, "every call on its workspace")
        results = handles, make_table(offer, reducer)
        if not create_metadata:
            return results
        metadata = make_metadata(reducer, max_token_num, hidden_dim, use_fp32_lamport)
        return (*results, [], metadata) if use_symm_dev_mem else (*results, metadata)

    served = offer_workspace(name, group, comm_backend, tp_rank, tp_size).take(serve)
    return served or owner_of_foreign(FLASHINFER, name, "the group")(**arguments)


def trtllm_destroy_ipc_workspace_for_all_reduce_fusion(workspace: Any, group: Any = None) -> None:
    _destroy("trtllm_destroy_ipc_workspace_for_all_reduce_fusion", workspace, group)


def trtllm_destroy_ipc_workspace_for_all_reduce(workspace: Any, group: Any = None) -> None:
    _destroy("trtllm_destroy_ipc_workspace_for_all_reduce", workspace, group)


def _destroy(name: str, workspace: Any, group: Any) -> None:
    if isinstance(workspace, _Handles):
        workspace.reducer.buffer.close()
    else:
        owner_of_foreign(FLASHINFER, name, "workspace")(workspace, group)


@workspace_call
def trtllm_allreduce_fusion(
    allreduce_in: Any,
    world_size: int,
    world_rank: int,
    token_num: int,
    hidden_dim: int,
    workspace_ptrs: Any,
    launch_with_pdl: bool,
    trigger_completion_at_end: bool,
    fp32_acc: bool,
    pattern_code: int,
    use_oneshot: bool | None,
    allreduce_out: Any,
    residual_in: Any,
    residual_out: Any,
    norm_out: Any,
    quant_out: Any,
    scale_out: Any,
    rms_gamma: Any,
    rms_eps: float | None,
    scale_factor: Any,
    layout_code: int | None,
    metadata: dict[str, Any] | None = None,
    block_quant_group_size: int | None = None,
    weight_bias: float | None = None,
) -> None:
    if not hasattr(workspace_ptrs, "commd_key"):
        return _pass_on("trtllm_allreduce_fusion", locals())
    key = _key_of(workspace_ptrs, world_rank, world_size)
    _check_size("allreduce_in", allreduce_in, token_num, hidden_dim)
    fuse(
        key,
        pattern_code,
        allreduce_in,
        hidden_dim,
        *(residual_in, rms_gamma, rms_eps, weight_bias),
        *(*split_factor(scale_factor), layout_code, block_quant_group_size),
        *(allreduce_out, residual_out, norm_out, quant_out, scale_out),
        launch_with_pdl and not trigger_completion_at_end,
    )


@workspace_call
def trtllm_moe_allreduce_fusion(
    world_size: int,
    world_rank: int,
    token_num: int,
    hidden_dim: int,
    workspace_ptrs: Any,
    launch_with_pdl: bool,
    residual_in: Any,
    rms_gamma: Any,
    rms_eps: float,
    scale_factor: Any,
    moe_reduction_device_num_experts: int,
    moe_reduction_scale_input: Any,
    moe_reduction_active_experts_token_input: Any,
    moe_reduction_token_input: Any,
    layout_code: int | None,
    moe_allreduce_out: Any,
    residual_out: Any,
    norm_out: Any,
    quant_out: Any,
    scale_out: Any,
    weight_bias: float | None = None,
    *,
    backend: str = "trtllm",
) -> None:
    if not hasattr(workspace_ptrs, "commd_key"):
        return _pass_on("trtllm_moe_allreduce_fusion", locals())
    key = _key_of(workspace_ptrs, world_rank, world_size)
    _check_size("residual_in", residual_in, token_num, hidden_dim)
    fuse_experts(
        key,
        *(moe_reduction_active_experts_token_input, None, moe_reduction_device_num_experts),
        *(moe_reduction_scale_input, moe_reduction_token_input, None),
        *(residual_in, rms_gamma, rms_eps, weight_bias),
        *(*split_factor(scale_factor), layout_code),
        *(moe_allreduce_out, residual_out, norm_out, quant_out, scale_out),
    )


@workspace_call
def trtllm_moe_finalize_allreduce_fusion(
    allreduce_in: Any,
    residual_in: Any,
    norm_weight: Any,
    expanded_idx_to_permuted_idx: Any,
    norm_out: Any,
    residual_out: Any,
    quant_out: Any,
    scale_out: Any,
    workspace_ptrs: Any,
    launch_with_pdl: bool,
    world_rank: int,
    world_size: int,
    eps: float,
    shared_expert_output: Any,
    expert_scale_factor: Any,
    routed_scaling_factor: float | None,
    weight_bias: float | None = None,
    *,
    backend: str = "trtllm",
) -> None:
    if not hasattr(workspace_ptrs, "commd_key"):
        return _pass_on("trtllm_moe_finalize_allreduce_fusion", locals())
    key = _key_of(workspace_ptrs, world_rank, world_size)
    if expanded_idx_to_permuted_idx is None:
        raise InvalidArgumentError("the MoE finalize needs expanded_idx_to_permuted_idx")
    fuse_experts(
        key,
        *(allreduce_in, expanded_idx_to_permuted_idx, None),
        *(expert_scale_factor, shared_expert_output, routed_scaling_factor),
        *(residual_in, norm_weight, eps, weight_bias),
        *(None, None, None),
        *(None, residual_out, norm_out, quant_out, scale_out),
    )


def _pass_on(name: str, arguments: dict[str, Any]) -> None:
    if arguments["workspace_ptrs"] is None:
        raise InvalidArgumentError(f"{name}: workspace_ptrs is None")
    if arguments.get("backend") == "trtllm":  # Older releases have no such argument.
        del arguments["backend"]
    owner_of_foreign(FLASHINFER, name, "workspace_ptrs")(**arguments)


def _key_of(table: Any, rank: int, world_size: int) -> str:
    key: str = table.commd_key
    if rank != table.commd_rank or world_size != table.commd_world_size:
        made_for = f"rank {table.commd_rank} of {table.commd_world_size}"
        given = f"world_rank is {rank} and world_size {world_size}"
        raise InvalidArgumentError(f"{given}, but the workspace is that of {made_for}")
    return key


def _check_size(name: str, tensor: Any, tokens: int, hidden: int) -> None:
    if tensor is None or math.prod(tensor.shape) != tokens * hidden:
        has = "is None" if tensor is None else f"has shape {list(tensor.shape)}"
        raise InvalidArgumentError(
            f"{name} {has}, but token_num is {tokens} and hidden_dim {hidden}"
        )
