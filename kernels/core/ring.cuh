// Lets a block reuse a few rows of its peers' slots, which then stay in L2.
#pragma once

#include <cstdint>

#include "kernels/core/round.cuh"

namespace commd::gpu {

/// Paces a block against the same block of every peer. Blocks work in steps that end in
/// Round::sync(). What step s sends, the receiver erases in step s + 1, and step s + kRingTurns
/// overwrites. So each block tells its peers how many steps it has done. That takes a fence, but no
/// data waits for it: the block's last warp does it beside the others' work.
class Ring {
 public:
  /// Every rank gives the same `sending_steps`.
  __device__ Ring(const Round& round, int sending_steps) {
    if (sending_steps == 0 || threadIdx.x < blockDim.x - kWarpSize) return;
    std::uint32_t& own = counts(round, round.rank())[round.rank()];
    origin_ = load_shared(own);
    __syncwarp();
    if (peer() == round.rank()) {
      store_shared(own, origin_ + sending_steps);
    } else if (peer() < round.world_size()) {
      sending_steps_ = sending_steps;
    }
  }

  /// Releases the erasures of the first `done` steps, which barriers have ordered before this.
  __device__ void announce(const Round& round, int done) const {
    if (!must_wait(done + kLead)) return;
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(counts(round, peer()) + round.rank()),
                 "r"(origin_ + done)
                 : "memory");
  }

  /// Comes before the barrier that starts `step`.
  __device__ void await_room(Round& round, int step) const {
    if (!must_wait(step)) return;
    round.wait([&] {
      std::uint32_t seen;
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];"
                   : "=r"(seen)
                   : "l"(counts(round, round.rank()) + peer())
                   : "memory");
      return static_cast<std::int32_t>(seen - origin_) >= step - kLead;
    });
  }

 private:
  static constexpr int kLead = kRingTurns - 2;

  static __device__ int peer() { return static_cast<int>(threadIdx.x) % kWarpSize; }
  static __device__ std::uint32_t* counts(const Round& round, int owner) {
    return round.slot(owner).steps[Round::block()];
  }
  [[nodiscard]] __device__ bool must_wait(int step) const {
    return step >= kRingTurns && step < sending_steps_;
  }

  std::uint32_t origin_ = 0;  // The steps of earlier operations.
  int sending_steps_ = 0;     // 0 in threads that speak to no peer.
};

}  // namespace commd::gpu
