#include "daemon/relay/ends.h"

#include "kernels/base/fail.h"

namespace commd::daemon {

Ends::Ends(const Site& site) : site_(site), thread_([this] { run(); }) {}

Ends::~Ends() { abort(); }

std::unique_lock<std::mutex> Ends::lock_if_whole() const {
  std::unique_lock lock(mutex_);
  if (aborting_) fail(ErrorCode::kUnavailable, "NCCL did not finish in time");
  return lock;
}

void Ends::keep(std::unique_ptr<nccl::Communicator> communicator, const Queue& queue) {
  End& end = all_.emplace_back();
  end.communicator = std::move(communicator);
  end.device = queue.device();
}

void Ends::add(const nccl::UniqueId& id, int size, int rank, const Queue& queue, nccl::Mode mode) {
  queue.select();
  const std::unique_lock lock = lock_if_whole();
  keep(std::make_unique<nccl::Communicator>(site_.nccl, id, size, rank, queue.stream(), mode),
       queue);
}

bool Ends::try_add_child(int parent, const Queue& queue) {
  const std::unique_lock lock = lock_if_whole();
  auto child = all_.at(parent).communicator->take_child(queue.stream());
  if (!child) return false;
  keep(std::move(child), queue);
  return true;
}

Ends::Held Ends::hold(int index) const {
  const End& end = all_.at(index);
  std::unique_lock own(end.mutex);
  const std::unique_lock lock = lock_if_whole();
  return {std::move(own), *end.communicator};
}

Clock::time_point Ends::begin_kernels(Clock::duration patience) {
  DeviceLock::Hold hold = site_.executor.device_lock().take(DeviceLock::kKernels);
  const std::unique_lock lock = lock_if_whole();
  kernels_ = std::move(hold);
  return deadline_.emplace(Clock::now() + patience);
}

void Ends::postpone(Clock::time_point deadline) {
  const std::lock_guard lock(mutex_);
  if (deadline_) deadline_ = deadline;
}

void Ends::end_kernels() {
  const std::unique_lock lock = lock_if_whole();
  deadline_.reset();
  kernels_.reset();
}

void Ends::abort() {
  const std::lock_guard lock(mutex_);
  aborting_ = true;
  asked_.notify_one();
}

/// The second is counted in looks, so that their owner has it even if the process was stopped.
void Ends::await_abort() {
  constexpr int kLooks = 10;
  std::unique_lock lock(mutex_);
  for (int late = 0; late < kLooks; late = deadline_ && Clock::now() >= *deadline_ ? late + 1 : 0) {
    if (asked_.wait_for(lock, std::chrono::milliseconds(100), [&] { return aborting_; })) break;
  }
  aborting_ = true;
  kernels_.reset();
}

/// Aborting one can wait for the kernels of the others, so all go at once. It also frees memory,
/// which holds up launches until the device is idle.
void Ends::run() {
  await_abort();
  if (all_.empty()) return;
  const auto waits = site_.executor.device_lock().take(DeviceLock::kDeviceWaits);
  const auto held = site_.executor.hold_back_shared_gpus();
  std::vector<std::jthread> threads;
  threads.reserve(all_.size());
  for (End& end : all_) {
    threads.emplace_back([this, &end] {
      // NCCL ends by going back to the thread's device, which would otherwise be the first.
      select_device(site_.platform, end.device);
      std::unique_lock lock(end.mutex);
      const auto aborted = std::move(end.communicator);
      lock.unlock();
    });
  }
}

}  // namespace commd::daemon
