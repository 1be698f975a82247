#pragma once

#include "kernels/moe/link.cuh"
#include "kernels/moe/retry.h"

namespace commd::gpu {

/// The barrier of retry.h, in one block.
class Barrier {
 public:
  static __device__ void prepare(const MoeArgs& /*args*/) {}

  __device__ Barrier(const MoeArgs& /*args*/, Link& link) : collective_(link.collective()) {}

  static __device__ bool send() { return true; }
  __device__ void receive() const { collective_.check_headers(); }

  /// Follows the operation, spoiled or not.
  static __device__ void decide(const Group& group, const MoeCollective& collective) {
    const auto peer = static_cast<int>(threadIdx.x);
    bool has_asked = false;
    if (collective.ok() && peer < group.world_size) {
      acquire_after_polling(collective.slot(group.rank).headers[peer].call);
      has_asked = has_asked_for_retry(group, MoeCollective::operation(), peer);
    }
    __syncwarp();
    const bool retries = barrier_or(has_asked);
    if (threadIdx.x != 0) return;
    if (retries)
      follow_mask(group);  // Whoever asked has seen the mask, but this GPU need not have.
    store_sys(group.gate->retries, static_cast<std::uint32_t>(retries));
  }

 private:
  MoeCollective& collective_;
};

}  // namespace commd::gpu
