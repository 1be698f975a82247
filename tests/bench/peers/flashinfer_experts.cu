// Calls FlashInfer's two MoE fusions through their own launchers, as flashinfer.cu does the others.

#include <algorithm>

namespace flashinfer::trtllm_moe_allreduce_fusion {
[[gnu::weak]] int get_sm_count();
#ifdef __clang__
using std::min;  // nvcc has a global one for host code.
#endif
}  // namespace flashinfer::trtllm_moe_allreduce_fusion

#include <flashinfer/comm/trtllm_moe_allreduce_fusion.cuh>

namespace fusion = flashinfer::trtllm_moe_allreduce_fusion;
using Value = __nv_bfloat16;

/// As gpu_contenders.py lays them out. Without `row_map`, the rows are dense.
struct ExpertTensors {
  void *rows, *residual, *weight, *out, *residual_out, *weights, *shared;
  int* row_map;
};

template <int kRanks>
static int launch(const fusion::AllReduceFusionParams<Value>& common, const ExpertTensors& tensors,
                  int top_k, bool pdl) {
  if (tensors.row_map == nullptr) {
    return fusion::moereduction_allreduce_fusion_kernel_launcher<Value, kRanks, false, true, true,
                                                                 false>(
        {common, top_k, static_cast<float*>(tensors.weights), tensors.rows, tensors.shared}, pdl);
  }
  return fusion::moefinalize_allreduce_fusion_kernel_launcher<Value, kRanks, true, true, false>(
      {common, top_k, tensors.weights, tensors.shared, tensors.row_map}, pdl);
}

extern "C" int flashinfer_experts(void** workspace, int rank, int ranks, int tokens, int hidden,
                                  const ExpertTensors* tensors, float eps, int top_k,
                                  bool /*one_shot*/, int pdl, cudaStream_t stream) {
  fusion::AllReduceFusionParams<Value> params{};
  spdlog::set_level(spdlog::level::err);  // It warns at every launch of over 128 tokens.
  params.nranks = ranks;
  params.rank = rank;
  params.size = tokens * hidden;
  params.hidden_dim = hidden;
  params.workspace = workspace;
  params.allreduce_in = tensors->rows;
  params.residual_in = tensors->residual;
  params.residual_out = tensors->residual_out;
  params.norm_out = tensors->out;
  params.rms_gamma = tensors->weight;
  params.rms_eps = eps;
  params.stream = stream;
  if (ranks == 2) return launch<2>(params, *tensors, top_k, pdl != 0);
  if (ranks == 4) return launch<4>(params, *tensors, top_k, pdl != 0);
  return ranks == 8 ? launch<8>(params, *tensors, top_k, pdl != 0) : cudaErrorInvalidValue;
}
