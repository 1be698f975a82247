"""In place of the all-reduce calls of `flashinfer.comm`."""

from commd.compat._custom_ar import (
    all_reduce,
    create_shared_buffer,
    dispose,
    free_shared_buffer,
    get_graph_buffer_ipc_meta,
    init_custom_ar,
    meta_size,
    register_buffer,
    register_graph_buffers,
)
from commd.compat._fusion import AllReduceFusionPattern, QuantizationSFLayout
from commd.compat._trtllm import (
    trtllm_allreduce_fusion,
    trtllm_create_ipc_workspace_for_all_reduce_fusion,
    trtllm_destroy_ipc_workspace_for_all_reduce,
    trtllm_destroy_ipc_workspace_for_all_reduce_fusion,
    trtllm_moe_allreduce_fusion,
    trtllm_moe_finalize_allreduce_fusion,
)
from commd.compat._unified import allreduce_fusion, create_allreduce_fusion_workspace

vllm_all_reduce = all_reduce
vllm_dispose = dispose
vllm_get_graph_buffer_ipc_meta = get_graph_buffer_ipc_meta
vllm_init_custom_ar = init_custom_ar
vllm_meta_size = meta_size
vllm_register_buffer = register_buffer
vllm_register_graph_buffers = register_graph_buffers

HELPERS = ("AllReduceFusionPattern", "QuantizationSFLayout", "vllm_meta_size")

__all__ = [
    "AllReduceFusionPattern",
    "QuantizationSFLayout",
    "all_reduce",
    "allreduce_fusion",
    "create_allreduce_fusion_workspace",
    "create_shared_buffer",
    "dispose",
    "free_shared_buffer",
    "get_graph_buffer_ipc_meta",
    "init_custom_ar",
    "meta_size",
    "register_buffer",
    "register_graph_buffers",
    "trtllm_allreduce_fusion",
    "trtllm_create_ipc_workspace_for_all_reduce_fusion",
    "trtllm_destroy_ipc_workspace_for_all_reduce",
    "trtllm_destroy_ipc_workspace_for_all_reduce_fusion",
    "trtllm_moe_allreduce_fusion",
    "trtllm_moe_finalize_allreduce_fusion",
    "vllm_all_reduce",
    "vllm_dispose",
    "vllm_get_graph_buffer_ipc_meta",
    "vllm_init_custom_ar",
    "vllm_meta_size",
    "vllm_register_buffer",
    "vllm_register_graph_buffers",
]
