#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "daemon/relay/queue.h"

namespace commd::daemon {

/// This node's ends of some communicators, and a thread that aborts them.
///
/// Only an abort ends a kernel whose peer has gone. Meanwhile, a thread that waits for the device
/// can hold up any other's call of the driver. So nothing on the way to an abort needs the driver.
class Ends {
 public:
  struct Held {
    std::unique_lock<std::mutex> lock;
    nccl::Communicator& end;
  };

  explicit Ends(const Site& site);
  /// Aborts, and waits for that, which waits for other buffers' kernels.
  ~Ends();
  Ends(const Ends&) = delete;
  Ends& operator=(const Ends&) = delete;

  /// Does not wait. From then on, the other calls throw kUnavailable.
  void abort();
  /// Around each step that launches kernels, which holds the DeviceLock. Returns its deadline. If
  /// it has not ended a second after that, they are aborted.
  Clock::time_point begin_kernels(Clock::duration patience);
  /// Gives the step that is under way, if any, a later deadline.
  void postpone(Clock::time_point deadline);
  void end_kernels();

  // Each takes the next index. None of their kernels may be running.
  void add(const nccl::UniqueId& id, int size, int rank, const Queue& queue, nccl::Mode mode = {});
  /// False until the split of end `parent` has made one.
  bool try_add_child(int parent, const Queue& queue);

  /// Keeps it from being aborted, so call no driver with it while its own kernel runs.
  [[nodiscard]] Held hold(int index) const;
  [[nodiscard]] bool is_ready(int index) const { return hold(index).end.is_ready(); }

 private:
  struct End {
    mutable std::mutex mutex;
    std::unique_ptr<nccl::Communicator> communicator;
    int device = 0;
  };

  [[nodiscard]] std::unique_lock<std::mutex> lock_if_whole() const;
  void keep(std::unique_ptr<nccl::Communicator> communicator, const Queue& queue);
  void await_abort();
  void run();

  const Site& site_;
  mutable std::mutex mutex_;
  std::condition_variable asked_;
  std::deque<End> all_;  // Only their owner adds to it, and not once they are being aborted.
  std::optional<Clock::time_point> deadline_;
  DeviceLock::Hold kernels_;
  bool aborting_ = false;
  std::jthread thread_;
};

}  // namespace commd::daemon
