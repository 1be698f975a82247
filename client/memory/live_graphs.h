#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/core/signature.h"

namespace commd::client {

/// How far a rank's live graphs reach into the memory that a shrink takes away. Thread-safe.
class LiveGraphs {
 public:
  struct Extent {
    std::int64_t bytes = 0;
    Signature call{};
    std::int64_t served_slot_bytes = 0;  ///< As in MemoryInUse.
  };

  /// The reach counts for as long as the result is held, which may be past this object's end.
  std::shared_ptr<const Extent> add(const Extent& extent) {
    auto held = std::make_shared<const Extent>(extent);
    const std::lock_guard lock(mutex_);
    live_.push_back(held);
    return held;
  }

  [[nodiscard]] bool is_empty() {
    const std::lock_guard lock(mutex_);
    return std::ranges::all_of(live_, [](const auto& extent) { return extent.expired(); });
  }

  Extent furthest() {
    const std::lock_guard lock(mutex_);
    std::erase_if(live_, [](const auto& extent) { return extent.expired(); });
    Extent furthest;
    for (const auto& weak : live_) {
      const auto extent = weak.lock();
      if (!extent) continue;
      const std::int64_t served = std::max(furthest.served_slot_bytes, extent->served_slot_bytes);
      if (extent->bytes > furthest.bytes || (furthest.bytes == 0 && served > 0)) furthest = *extent;
      furthest.served_slot_bytes = served;
    }
    return furthest;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<const Extent>> live_;
};

}  // namespace commd::client
