"""The fused all-reduce in one call, with a workspace that is made at first use."""

import math
from dataclasses import dataclass
from typing import Any

from commd import _frameworks
from commd._groups import members_of
from commd._refusals import collective
from commd.all_reduce import AllReduceBuffer
from commd.compat import _trtllm
from commd.compat._custom_ops import custom_op, is_compiling, torch_module
from commd.compat._reducer import find_buffer
from commd.errors import ConflictError, InvalidArgumentError


@dataclass
class _Group:
    group: Any
    rank: int
    world_size: int
    handles: Any = None
    table: Any = None
    early_refusals: int = 0
    """Of calls for which there was no workspace to count them."""


_groups: list[_Group] = []


def _find_buffer(given: list[Any]) -> AllReduceBuffer | None:
    try:
        known = _known(given[0])
    except (IndexError, InvalidArgumentError):  # There is no group to tell.
        return None
    if known.table is None:
        known.early_refusals += 1
    return find_buffer(getattr(known.table, "commd_key", None))


@collective(_find_buffer)
def allreduce_residual_rmsnorm(
    group: Any,
    input_tensor: Any,
    residual: Any,
    weight: Any,
    eps: float = 1e-6,
    max_token_num: int = 2048,
    use_oneshot: bool | None = None,
    trigger_completion_at_end: bool = False,
    fp32_acc: bool = False,
) -> tuple[Any, Any]:
    """Returns the norm and the new residual, or two Nones if there is only one rank.

    `group` is a process group, None for the default one, or FastDeploy's config.
    """
    group, is_compiled = _unwrapped(group), is_compiling()
    if is_compiled:
        world_size = torch_module().distributed.get_world_size(group)
    else:
        known = _known(group)
        world_size = known.world_size
    if world_size == 1:
        return None, None
    if input_tensor is None:
        raise InvalidArgumentError("input_tensor is None")
    shape = input_tensor.shape
    normed, summed = input_tensor.new_empty(shape), input_tensor.new_empty(shape)
    operands = input_tensor, residual, weight, eps, normed, summed
    if is_compiled:
        name = "" if group is None else group.group_name
        _run_on_named(name, *operands, max_token_num, trigger_completion_at_end)
    else:
        _run(known, *operands, max_token_num, trigger_completion_at_end)
    return normed, summed


def cleanup_workspaces() -> None:
    """Frees those of `allreduce_residual_rmsnorm`. Its next call makes another.

    Call it before a default group is replaced.
    """
    for known in _groups:
        if known.handles is not None:
            _trtllm.trtllm_destroy_ipc_workspace_for_all_reduce_fusion(known.handles, known.group)
        known.handles = known.table = None


def _known(group: Any) -> _Group:
    group = _unwrapped(group)
    for known in _groups:
        if known.group is group:
            return known
    _groups.append(_Group(group, *members_of(group)[:2]))
    return _groups[-1]


def _unwrapped(group: Any) -> Any:
    if is_compiling() and isinstance(group, torch_module().distributed.ProcessGroup):
        return group  # The compiler cannot ask one for an attribute that it lacks.
    return group.parallel_config.tp_group if hasattr(group, "parallel_config") else group


@custom_op(
    "allreduce_residual_rmsnorm",
    "str group_name, Tensor x, Tensor residual, Tensor weight, float eps, Tensor(a!) normed, "
    "Tensor(b!) summed, int max_tokens, bool triggers_at_end",
)
def _run_on_named(group_name: str, *arguments: Any) -> None:
    resolve = torch_module().distributed.distributed_c10d._resolve_process_group
    _run(_known(resolve(group_name) if group_name else None), *arguments)


def _run(
    known: _Group,
    x: Any,
    residual: Any,
    weight: Any,
    eps: float,
    normed: Any,
    summed: Any,
    max_tokens: int,
    triggers_at_end: bool,
) -> None:
    *leading, hidden = x.shape
    if known.table is None:
        library = _frameworks.of("input_tensor", x)
        if library.is_capturing(library.device(x)):
            raise ConflictError("a workspace cannot be made during graph capture; call once before")
        known.handles, known.table = _trtllm.trtllm_create_ipc_workspace_for_all_reduce_fusion(
            known.rank, known.world_size, max_tokens, hidden, x.element_size() == 4, known.group
        )
        if buffer := find_buffer(getattr(known.table, "commd_key", None)):
            for _ in range(known.early_refusals):
                buffer._count_refusal([x])
        known.early_refusals = 0
    _trtllm.trtllm_allreduce_fusion(
        *(x, known.world_size, known.rank, math.prod(leading), hidden, known.table),
        *(True, triggers_at_end, True, 1, None),
        *(None, residual, summed, normed, None, None, weight, eps, None, None),
    )
