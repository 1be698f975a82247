// What every collective kernel is launched with.
#pragma once

#include <cstdint>

#include "kernels/core/group.h"

namespace commd::gpu {

/// When a programmatic dependent of the kernel may start.
enum class Release : std::uint8_t { kAtExit, kAtStart, kOncePeersRun };

/// Where ranks share a GPU, a dependent kernel that started at once could take a peer's SMs. So
/// could another buffer's on the daemon's streams.
inline Release choose_release(bool may_release, const GpuShare& share,
                              const Completion& completion) {
  if (!may_release || completion.is_wanted()) return Release::kAtExit;
  return share.ranks_per_gpu == 1 ? Release::kAtStart : Release::kOncePeersRun;
}

/// Must be a __grid_constant__ parameter, since Collective keeps its address.
struct CollectiveArgs {
  Group group;
  Signature signature;
  Completion completion;
  std::uint64_t launch_id;  ///< From new_launch_id().
  std::int64_t input_bytes;
  std::int64_t extent_bytes;  ///< How much of a slot the launch touches.
  Release release;
};

}  // namespace commd::gpu
