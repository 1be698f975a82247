#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/core/group.h"
#include "proto/platform/platform.h"

namespace commd::daemon {

/// Addresses through which one store reaches the slots of every rank, over an NVLink switch.
struct Multicast {
  std::shared_ptr<std::byte> base{};  ///< For Group::multicast. Null if there are none.
  std::string obstacle{};             ///< Why there are none.

  /// Has them only if they have given the same bits as plain stores. The slots of `group` must be
  /// new, each one chunk, and are written over.
  static Multicast make(Platform& platform, const std::vector<int>& devices, Group group);
};

}  // namespace commd::daemon
