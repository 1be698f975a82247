#include <cuda_runtime.h>

#include "kernels/router/cuda.h"
#include "kernels/router/select.h"

namespace commd::gpu {
namespace {

struct Warp {
  static constexpr int kSize = 32;
  static __device__ int lane() { return static_cast<int>(threadIdx.x); }
  static __device__ void sync() { __syncwarp(); }
  static __device__ float sum(float value) {
    for (int step = 1; step < kSize; step *= 2) value += __shfl_xor_sync(~0U, value, step);
    return value;
  }
  static __device__ std::uint64_t most(std::uint64_t value) {
    const auto high = static_cast<unsigned>(value >> 32);
    const unsigned highest = __reduce_max_sync(~0U, high);
    return std::uint64_t{highest} << 32 |
           __reduce_max_sync(~0U, high == highest ? static_cast<unsigned>(value) : 0U);
  }
  static __device__ void count(std::int32_t& word) { atomicAdd(&word, 1); }
};

using Selection = router::Selection<Warp>;
constexpr int kWarps = 4;

__global__ void route(const __grid_constant__ RouterOp op) {
  extern __shared__ std::uint32_t words[];
  const unsigned token = blockIdx.x * kWarps + threadIdx.y;
  if (token < op.tokens)
    Selection(op, token, words + threadIdx.y * Selection::words_for(op.experts)).run();
}

}  // namespace

void load_router_kernel() { load_kernel(reinterpret_cast<const void*>(route)); }

void launch_router(const RouterOp& op, Stream stream) {
  if (op.tokens == 0) return;
  route<<<ceil_div(op.tokens, kWarps), dim3(Warp::kSize, kWarps),
          kWarps * Selection::words_for(op.experts) * 4, stream>>>(op);
  check_runtime(cudaGetLastError(), "launch the router");
}

}  // namespace commd::gpu
