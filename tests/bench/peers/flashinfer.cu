// Calls FlashInfer's fused kernel through its own launcher. The header comes from the installed
// flashinfer-python package when the benchmark runs.

#include <algorithm>

// The launcher sizes its grid for a GPU of its own. This lets support.cu tell it another SM count.
namespace flashinfer::trtllm_allreduce_fusion {
[[gnu::weak]] int get_sm_count();
#ifdef __clang__
using std::min;  // nvcc has a global one for host code.
#endif
}  // namespace flashinfer::trtllm_allreduce_fusion

#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>

namespace fusion = flashinfer::trtllm_allreduce_fusion;

extern "C" int flashinfer_fused(void** workspace, int rank, int ranks, int tokens, int hidden,
                                void* input, void* residual, void* weight, void* out,
                                void* residual_out, float eps, bool one_shot, bool pdl,
                                cudaStream_t stream) {
  constexpr auto kPattern = fusion::AllReduceFusionPattern::kARResidualRMSNorm;
  fusion::AllReduceFusionParams<__nv_bfloat16> params{};
  params.nranks = ranks;
  params.rank = rank;
  params.size = tokens * hidden;
  params.hidden_dim = hidden;
  params.workspace = workspace;
  params.allreduce_in = input;
  params.residual_in = residual;
  params.residual_out = residual_out;
  params.norm_out = out;
  params.rms_gamma = weight;
  params.rms_eps = eps;
  params.use_oneshot = one_shot;
  params.stream = stream;
  params.pattern = kPattern;
  // Without FP32 accumulation, which is its default and its faster setting.
  switch (ranks) {
    case 2:
      return fusion::allreduce_fusion_kernel_launcher<kPattern, __nv_bfloat16, 2, false>(params,
                                                                                         pdl);
    case 4:
      return fusion::allreduce_fusion_kernel_launcher<kPattern, __nv_bfloat16, 4, false>(params,
                                                                                         pdl);
    case 8:
      return fusion::allreduce_fusion_kernel_launcher<kPattern, __nv_bfloat16, 8, false>(params,
                                                                                         pdl);
    default:
      return cudaErrorInvalidValue;
  }
}
