#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <variant>

#include "daemon/executor/persistent/post_template.h"
#include "daemon/executor/polling.h"
#include "kernels/all_reduce/op.h"
#include "kernels/core/group.h"
#include "kernels/moe/plan.h"
#include "proto/ipc/mailbox.h"

namespace commd::daemon {

/// Where a rank's work runs: it is the `lane`-th of `lanes` ranks of its buffer on `device`.
struct StreamSlot {
  int device = 0;
  int stream_index = 0;
  int streams = 1;
};

struct MoeWork {
  MoeOp op;
  MoePlan plan;
};

/// One rank's part of an operation.
struct Task {
  std::variant<AllReduceOp, MoeWork> work;
  Group group;
  GpuShare share;
  PeerArenas arenas;  ///< Each starts with the rank's staging.
  Completion completion;
  StreamSlot stream_slot;
  StatusPage* status = nullptr;  ///< The group's, as the CPU addresses it, like `mailbox`.
  Mailbox* mailbox = nullptr;
  PersistentWords* persistent_words = nullptr;
  std::optional<PostTemplate> linger;
  std::atomic<int>* unlaunched = nullptr;  ///< The task's last touch of its buffer lowers this.
};

/// Logs `error`, and fails the task's buffer.
void report_failure(const Task& task, const std::exception& error);

/// A thread that runs tasks in order.
class TaskQueue {
 public:
  TaskQueue(std::function<void(const Task&)> run, Polling polling);

  void push(const Task& task);
  /// Whether every task that was pushed has run.
  [[nodiscard]] bool idle() const { return unfinished_ == 0; }

 private:
  void serve(const std::stop_token& stop);

  std::function<void(const Task&)> run_;
  Polling polling_;
  std::mutex mutex_;
  std::condition_variable_any filled_;
  std::deque<Task> tasks_;
  std::atomic<int> unfinished_{0};
  std::jthread thread_;
};

}  // namespace commd::daemon
