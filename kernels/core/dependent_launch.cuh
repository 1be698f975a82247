// Programmatic dependent launch, which lets a kernel start before the one ahead of it has ended.
#pragma once

#include <cuda_runtime.h>

#include "kernels/core/ptx.cuh"

namespace commd::gpu {

/// Brings a kernel's parameter into the constant cache, while the kernel ahead is still running.
template <class Args>
__device__ void fetch_parameters(const Args& args) {
  constexpr unsigned kLineWords = 16;
  unsigned any = 0;
#pragma unroll
  for (unsigned at = 0; at < sizeof(Args) / 4; at += kLineWords)
    any |= reinterpret_cast<const unsigned*>(&args)[at];
  if (any == 0) __nanosleep(0);  // A use, or the loads would be dropped.
}

/// Each `cluster_height` blocks of a column are a cluster. That and `early` need sm_90.
template <class Args>
cudaError_t launch(void (*kernel)(Args), dim3 grid, dim3 block, cudaStream_t stream, bool early,
                   const Args& args, unsigned cluster_height = 1) {
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{grid, block, 0, stream, attributes, 0};
  if (early) {
    cudaLaunchAttribute& programmatic = attributes[config.numAttrs++];
    programmatic.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    programmatic.val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster_height > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {1, cluster_height, 1};
  }
  return cudaLaunchKernelEx(&config, kernel, args);
}

}  // namespace commd::gpu
