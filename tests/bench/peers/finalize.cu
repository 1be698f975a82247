// MoE finalize as a kernel of its own, to compare with the fused one. All of a thread's rows are
// loaded at once.

#include <cuda_bf16.h>
#include <cuda_runtime.h>

namespace {

constexpr int kTopK = 8;
constexpr int kThreads = 128;

struct alignas(16) Packet {
  __nv_bfloat162 pairs[4];
};

__global__ void finalize(const Packet* rows, const int* row_map, const float* weights, Packet* out,
                         int row_packets) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  const auto at = static_cast<int>(blockIdx.y * kThreads + threadIdx.x);
  const auto token = static_cast<int>(blockIdx.x);
  if (at >= row_packets) return;
  Packet got[kTopK] = {};
  for (int k = 0; k < kTopK; ++k) {
    const long row = row_map[token * kTopK + k];
    if (row >= 0) got[k] = rows[row * row_packets + at];
  }
  Packet sum;
  for (int i = 0; i < 4; ++i) {
    float2 pair{};
    for (int k = 0; k < kTopK; ++k) {
      pair.x += weights[token * kTopK + k] * __low2float(got[k].pairs[i]);
      pair.y += weights[token * kTopK + k] * __high2float(got[k].pairs[i]);
    }
    sum.pairs[i] = __float22bfloat162_rn(pair);
  }
  out[static_cast<long>(token) * row_packets + at] = sum;
}

}  // namespace

extern "C" int launch_finalize(const void* rows, const int* row_map, const float* weights,
                               void* out, int tokens, int hidden, bool pdl, cudaStream_t stream) {
  const int row_packets = hidden / 8;
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const dim3 grid(tokens, (row_packets + kThreads - 1) / kThreads);
  const cudaLaunchConfig_t config{grid, kThreads, 0, stream, &early, pdl ? 1U : 0U};
  return cudaLaunchKernelEx(&config, finalize, static_cast<const Packet*>(rows), row_map, weights,
                            static_cast<Packet*>(out), row_packets);
}
