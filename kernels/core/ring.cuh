// Lets a block reuse a few rows of its peers' slots, which then stay in L2.
#pragma once

#include <cstdint>

#include "kernels/core/collective.cuh"

namespace commd::gpu {

/// How a block tells those of every peer on its `channel` how far it has come. Whole warps make
/// one, but only the block's last speaks.
class StepCounts {
 public:
  /// No rank counts beyond `steps` in this operation. Unless it `is_used`, none counts at all.
  __device__ StepCounts(Collective& collective, int channel, int steps, bool is_used = true)
      : collective_(collective), channel_(channel) {
    if (!is_used || Collective::thread() < blockDim.x * blockDim.y - kWarpSize) return;
    std::uint32_t* own = counts(collective.rank());
    origin_ = load_sys(own[collective.rank()]);
    __syncwarp();
    if (peer() == collective.rank()) store_sys(own[peer()], origin_ + steps);
    speaks_ = peer() < collective.world_size() && peer() != collective.rank();
  }

  /// Covers all that the block did before its last barrier.
  __device__ void release(int count) const {
    if (speaks_) store_release(counts(peer())[collective_.rank()], origin_ + count);
  }

  __device__ void tell(int count) const {
    if (speaks_) store_sys(counts(peer())[collective_.rank()], origin_ + count);
  }

  __device__ __forceinline__ void await(int count) const {
    if (!speaks_) return;
    const std::uint32_t& word = counts(collective_.rank())[peer()];
    collective_.wait(
        [&] { return static_cast<std::int32_t>(load_acquire(word) - origin_) >= count; });
  }

 private:
  static __device__ int peer() { return static_cast<int>(threadIdx.x) % kWarpSize; }
  [[nodiscard]] __device__ std::uint32_t* counts(int owner) const {
    return collective_.slot(owner).steps[channel_];
  }

  Collective& collective_;
  int channel_;
  std::uint32_t origin_ = 0;  // The steps of earlier operations.
  bool speaks_ = false;
};

/// Paces a block against the peers' on its `channel`, through `steps` steps that each end in
/// Collective::sync(). What step s sends, the receiver erases in step s + 1, and step s +
/// kRingTurns overwrites. So each block tells its peers how many steps it has done. That takes a
/// fence, but no data waits for it: the block's last warp does nothing else. Other callers only
/// keep step. `multicasts` says that peers overwrite with send_to_all().
__device__ __forceinline__ void pace_ring(Collective& collective, int channel, int steps,
                                          bool wraps, bool multicasts = false) {
  constexpr int kLead = kRingTurns - 2;
  const StepCounts counts(collective, channel, steps, wraps);
  // The last step sends nothing.
  const auto overwrites = [&](int step) { return wraps && step >= kRingTurns && step < steps - 1; };

  for (int done = 0; done < steps; ++done) {
    // The barriers have ordered the block's erasures before this.
    if (overwrites(done + kLead)) {
      if (multicasts) fence_aliases();
      counts.release(done);
    }
    if (overwrites(done + 1)) counts.await(done + 1 - kLead);
    if (!collective.sync()) return;
  }
}

}  // namespace commd::gpu
