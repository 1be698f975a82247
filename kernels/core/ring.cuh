// Lets a block reuse a few rows of its peers' slots, which then stay in L2.
#pragma once

#include <cstdint>

#include "kernels/core/collective.cuh"

namespace commd::gpu {

/// Paces a block against the same block of every peer, through `steps` steps that each end in
/// Collective::sync(). What step s sends, the receiver erases in step s + 1, and step s +
/// kRingTurns overwrites. So each block tells its peers how many steps it has done. That takes a
/// fence, but no data waits for it: the block's last warp does nothing else. Other callers only
/// keep step. `multicasts` says that peers overwrite with send_to_all().
__device__ __forceinline__ void pace_ring(Collective& collective, int steps, bool wraps,
                                          bool multicasts = false) {
  constexpr int kLead = kRingTurns - 2;
  const int peer = static_cast<int>(threadIdx.x) % kWarpSize;
  const auto counts = [&](int owner) { return collective.slot(owner).steps[Collective::block()]; };
  std::uint32_t* own = counts(collective.rank());

  std::uint32_t origin = 0;  // The steps of earlier operations.
  bool speaks = false;
  if (wraps && Collective::thread() >= blockDim.x * blockDim.y - kWarpSize) {
    origin = load_sys(own[collective.rank()]);
    __syncwarp();
    if (peer == collective.rank()) store_sys(own[peer], origin + steps);
    speaks = peer < collective.world_size() && peer != collective.rank();
  }
  // The last step sends nothing.
  const auto overwrites = [&](int step) {
    return speaks && step >= kRingTurns && step < steps - 1;
  };

  for (int done = 0; done < steps; ++done) {
    // The barriers have ordered the block's erasures before this.
    if (overwrites(done + kLead)) {
      if (multicasts) fence_aliases();
      store_release(counts(peer)[collective.rank()], origin + done);
    }
    if (overwrites(done + 1)) {
      collective.wait([&] {
        return static_cast<std::int32_t>(load_acquire(own[peer]) - origin) >= done + 1 - kLead;
      });
    }
    if (!collective.sync()) return;
  }
}

}  // namespace commd::gpu
