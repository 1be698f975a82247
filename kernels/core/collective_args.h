// What every collective kernel is launched with.
#pragma once

#include <cstdint>

#include "kernels/core/group.h"
#include "kernels/core/release.h"

namespace commd::gpu {

/// Where ranks share a GPU, a dependent kernel that started at once could take a peer's SMs. So
/// could another buffer's on the daemon's streams.
inline Release choose_release(Release earliest, const GpuShare& share,
                              const Completion& completion) {
  if (completion.is_wanted()) return Release::kAtExit;
  return share.ranks_per_gpu == 1 ? earliest : lesser(earliest, Release::kOncePeersRun);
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
