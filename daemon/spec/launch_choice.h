#pragma once

#include <span>
#include <string>

#include "daemon/spec/requests.h"
#include "kernels/core/group.h"

namespace commd::daemon {

struct LaunchChoice {
  v1::Launch launch = v1::LAUNCH_UNSPECIFIED;
  std::string reason;
  std::string warning;
  /// Whether the daemon and all workers have MPS, so that their kernels run side by side.
  bool concurrent = false;
  /// Whether it rests on a worker mapping the memory of a GPU that it does not see.
  bool is_tentative = false;
  GpuShare share;
};

struct LaunchNeeds {
  /// Whether ranks that join later may have to share a GPU, even if those that are there do not.
  bool few_gpus = false;
  bool shared_arenas = false;
  bool relayed = false;
};

/// Decides who launches for a full group. `devices[r]` is rank r's device as the daemon sees it,
/// and `joins[r].device()` as that worker does. The former has no UUID for a rank that is no
/// member. They must have peer access, unless the buffer is relayed. Throws if the group cannot
/// work.
LaunchChoice choose_launch(v1::Backend backend, v1::Launch requested, std::span<const Join> joins,
                           std::span<const v1::Device> devices, LaunchNeeds needs = {});

}  // namespace commd::daemon
