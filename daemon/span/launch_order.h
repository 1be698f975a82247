#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <set>

namespace commd::daemon {

/// Gives the operations of all of a daemon's spans an order, which every daemon that shares two of
/// them has too. It is Skeen's: each daemon proposes a time for an operation, and the latest
/// counts. Thread-safe.
class LaunchOrder {
 public:
  /// An operation's place, from its proposal until it has been launched.
  class Turn {
   public:
    Turn(LaunchOrder& order, std::uint64_t span_id) : order_(order) {
      const std::lock_guard lock(order_.mutex_);
      place_ = *order_.waiting_.emplace(++order_.clock_, span_id).first;
    }
    ~Turn() {
      const std::lock_guard lock(order_.mutex_);
      order_.waiting_.erase(place_);
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    /// Never 0.
    [[nodiscard]] std::uint64_t time() const { return place_.first; }

    void fix(std::uint64_t latest) {
      const std::lock_guard lock(order_.mutex_);
      order_.waiting_.erase(place_);
      place_.first = latest;
      order_.waiting_.insert(place_);
      order_.clock_ = std::max(order_.clock_, latest);
    }

    /// After fix(). A time only ever moves on, and a new one is later, so none can overtake this.
    [[nodiscard]] bool has_come() const {
      const std::lock_guard lock(order_.mutex_);
      return *order_.waiting_.begin() == place_;
    }

   private:
    LaunchOrder& order_;
    std::pair<std::uint64_t, std::uint64_t> place_;
  };

  /// How many spans there are.
  std::atomic<int> users{0};

 private:
  std::mutex mutex_;
  std::uint64_t clock_ = 0;
  std::set<std::pair<std::uint64_t, std::uint64_t>> waiting_;
};

}  // namespace commd::daemon
