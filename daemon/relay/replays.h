#pragma once

#include <map>

#include "daemon/relay/queue.h"

namespace commd::daemon {

/// The calls that recur on one communicator, as graphs. Otherwise one that does not block starts a
/// thread for each. All ranks must give the same keys, since NCCL needs all to capture or none.
class Replays {
 public:
  /// `enqueue` makes the call, and `await_launch` waits until that is on the stream.
  void run(const Queue& queue, std::uint64_t key, const std::function<void()>& enqueue,
           const std::function<void()>& await_launch) {
    constexpr std::size_t kMaxKeys = 512;
    const auto found = graphs_.find(key);
    if (found == graphs_.end()) {
      if (graphs_.size() < kMaxKeys) graphs_[key];
      return enqueue();
    }
    if (!found->second) {
      found->second = queue.record([&] {
        enqueue();
        await_launch();
      });
    }
    found->second ? queue.replay(found->second) : enqueue();
  }

 private:
  std::map<std::uint64_t, std::shared_ptr<void>> graphs_;
};

}  // namespace commd::daemon
