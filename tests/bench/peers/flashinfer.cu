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

// The file is compiled once for each pattern code, and gives flashinfer_pattern_<code>.
#ifndef PATTERN
#define PATTERN 1
#endif
#define JOINED(prefix, code) prefix##code
#define NAME_OF(code) JOINED(flashinfer_pattern_, code)

/// As gpu_contenders.py lays them out.
struct Tensors {
  void *input, *residual, *weight, *out, *residual_out, *codes, *scales;
  float* factor;
};

/// `pdl_mode` is 0 for none, 1 to release the next kernel at the end, or 2 at the start.
extern "C" int NAME_OF(PATTERN)(void** workspace, int rank, int ranks, int tokens, int hidden,
                                const Tensors* tensors, float eps, int group, bool one_shot,
                                int pdl_mode, cudaStream_t stream) {
  const bool pdl = pdl_mode > 0;
  constexpr auto kPattern = static_cast<fusion::AllReduceFusionPattern>(PATTERN);
  fusion::AllReduceFusionParams<__nv_bfloat16> params{};
  params.nranks = ranks;
  params.rank = rank;
  params.size = tokens * hidden;
  params.hidden_dim = hidden;
  params.workspace = workspace;
  params.allreduce_in = tensors->input;
  params.residual_in = tensors->residual;
  params.residual_out = tensors->residual_out;
  (PATTERN == 0 ? params.allreduce_out : params.norm_out) = tensors->out;
  params.quant_out = tensors->codes;
  params.scale_out = tensors->scales;
  params.scale_factor = tensors->factor;
  params.block_quant_group_size = group;
  params.tma_aligned_mn = (tokens + 3) / 4 * 4;
  params.rms_gamma = tensors->weight;
  params.rms_eps = eps;
  params.use_oneshot = one_shot;
  params.trigger_completion_at_end = pdl_mode < 2;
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
