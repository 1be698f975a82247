#include "daemon/executor/task_queue.h"

#include <spdlog/spdlog.h>

namespace commd::daemon {

void report_failure(const Task& task, const std::exception& error) {
  spdlog::error("rank {}: {}", task.group.rank, error.what());
  task.status->report(Reporter::kernel(task.group.rank), {FaultKind::kLaunchFailed});
}

TaskQueue::TaskQueue(std::function<void(const Task&)> run, Polling polling)
    : run_(std::move(run)),
      polling_(polling),
      thread_([this](const std::stop_token& stop) { serve(stop); }) {}

void TaskQueue::push(const Task& task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(task);
  }
  // After the lock is free, or the polling thread would go to sleep on it.
  ++unfinished_;
  filled_.notify_one();
}

void TaskQueue::serve(const std::stop_token& stop) {
  while (true) {
    const auto until = std::chrono::steady_clock::now() + polling_.duration;
    for (unsigned polls = 1; unfinished_ <= 0 && std::chrono::steady_clock::now() < until;
         ++polls) {
      polling_.relax(polls);
    }

    std::unique_lock lock(mutex_);
    if (!filled_.wait(lock, stop, [&] { return !tasks_.empty(); })) return;
    const Task task = tasks_.front();
    tasks_.pop_front();
    lock.unlock();

    try {
      run_(task);
    } catch (const std::exception& error) {
      report_failure(task, error);
    }
    --*task.unlaunched;
    --unfinished_;
  }
}

}  // namespace commd::daemon
