// The blocks that share a row pass parts of its totals to each other's inboxes. Those are in shared
// memory if the blocks were launched as a cluster, which saves a trip to L2, and else in the slot.
#pragma once

#include <cstdint>

#include "kernels/core/collective.cuh"

namespace commd::gpu {

class Siblings {
 public:
  /// The whole block calls this first. It reads no memory, and so need not wait for its turn.
  static __device__ void gather() {
    if (!are_a_cluster()) return;
    for (unsigned at = threadIdx.x; at < Slot::kMaxSplitPartials; at += blockDim.x)
      own_words()[at] = kEmptyWord;
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
    // A release of shared memory alone makes no trip to L2.
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; "
        "barrier.cluster.wait;" ::
            : "memory");
#else
    meet();
#endif
  }

  /// A block's shared memory must outlast all writes to it. So one that may not have had them all
  /// calls this last, once its siblings can learn of any failure.
  static __device__ void outwait() {
    if (are_a_cluster()) meet();
  }

  /// Of the block that has `part` of the row. Each word is kEmptyWord between uses.
  static __device__ std::uint32_t* inbox(const Collective& collective, int part) {
#if __CUDA_ARCH__ >= 900
    if (are_a_cluster()) {
      std::uint32_t* words = nullptr;
      asm("mapa.u64 %0, %1, %2;" : "=l"(words) : "l"(own_words()), "r"(part));
      return words;
    }
#endif
    return collective.slot(collective.rank()).partials[part * gridDim.x + blockIdx.x];
  }

  static __device__ std::uint32_t* own_inbox(const Collective& collective) {
    return are_a_cluster() ? own_words()
                           : collective.slot(collective.rank()).partials[Collective::block()];
  }

 private:
  static __device__ std::uint32_t* own_words() {
    __shared__ std::uint32_t words[Slot::kMaxSplitPartials];
    return words;
  }

  static __device__ bool are_a_cluster() {
    unsigned blocks = 1;
#if __CUDA_ARCH__ >= 900
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
#endif
    return blocks > 1;
  }

  /// It does not wait for threads that have exited.
  static __device__ void meet() {
#if __CUDA_ARCH__ >= 900
    __syncwarp();
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
  }
};

}  // namespace commd::gpu
