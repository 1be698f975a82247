#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/base/clock.h"

namespace commd::daemon {

/// Bounds the relayed operations that are under way on each GPU. One that waits holds up two of its
/// hardware queues, and beyond those a kernel would line up behind another buffer's. Half of the
/// budget is for operations that another node already waits in, so that two nodes cannot each
/// spend it all on what the other has no room for. Thread-safe.
class QueueBudget {
 public:
  /// Null if there is no room. `devices` must outlast the result.
  std::shared_ptr<void> try_take(const std::vector<int>& devices, bool is_awaited) {
    constexpr int kMost = 8;
    const std::lock_guard lock(mutex_);
    const auto is_full = [&](int device) {
      return taken_[device] >= (is_awaited ? kMost : kMost / 2);
    };
    if (std::ranges::any_of(devices, is_full)) {
      refused_ = Clock::now();
      return nullptr;
    }
    for (const int device : devices) ++taken_[device];
    return {this, [&devices](QueueBudget* budget) {
              const std::lock_guard again(budget->mutex_);
              for (const int device : devices) --budget->taken_[device];
            }};
  }

  [[nodiscard]] bool is_wanted() const {
    const std::lock_guard lock(mutex_);
    return Clock::now() - refused_ < std::chrono::milliseconds(2);
  }

 private:
  mutable std::mutex mutex_;
  std::map<int, int> taken_;
  Clock::time_point refused_;
};

}  // namespace commd::daemon
