#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "daemon/span/site.h"

namespace commd::daemon {

/// This node's ends of some communicators, and a thread that aborts them.
///
/// Only an abort ends a kernel whose peer has gone. Meanwhile, a thread that waits for the device
/// can hold up any other's call of the driver. So nothing on the way to an abort needs the driver.
class Ends {
 public:
  using All = std::vector<std::unique_ptr<nccl::Communicator>>;

  explicit Ends(const Site& site);
  /// Aborts, and waits for that. Graphs of their calls must have gone.
  ~Ends();
  Ends(const Ends&) = delete;
  Ends& operator=(const Ends&) = delete;

  /// Returns `use(all)`, which must not block. Throws kUnavailable once they are being aborted.
  template <class Use>
  auto with(Use use) const {
    const std::unique_lock lock = lock_if_whole();
    return use(all_);
  }

  /// Returns its index.
  int add(const nccl::UniqueId& id, int size, int rank, void* stream);
  [[nodiscard]] bool is_ready(int index) const;

  /// Unless this is called again, they are aborted a second after `deadline`. Throws like with().
  void watch(std::optional<Clock::time_point> deadline);
  /// Does not wait.
  void abort();

 private:
  [[nodiscard]] std::unique_lock<std::mutex> lock_if_whole() const;
  All await_abort();
  void run();

  const Site& site_;
  mutable std::mutex mutex_;
  std::condition_variable asked_;
  All all_;
  std::optional<Clock::time_point> deadline_;
  bool aborting_ = false;
  std::jthread thread_;
};

}  // namespace commd::daemon
