// Programmatic dependent launch, which lets a kernel start before the one ahead of it has ended.
#pragma once

#include <cuda_runtime.h>

namespace commd::gpu {

/// A kernel that is launched early may read nothing before this.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may start once every block has called this or exited.
__device__ inline void release_later_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class Args>
cudaError_t launch(void (*kernel)(Args), dim3 grid, dim3 block, cudaStream_t stream, bool early,
                   const Args& args) {
  cudaLaunchAttribute programmatic{};
  programmatic.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  programmatic.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, 0, stream, &programmatic, early ? 1U : 0U};
  return cudaLaunchKernelEx(&config, kernel, args);
}

}  // namespace commd::gpu
