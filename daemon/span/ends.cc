#include "daemon/span/ends.h"

#include "kernels/core/fail.h"

namespace commd::daemon {

Ends::Ends(const Site& site) : site_(site), thread_([this] { run(); }) {}

Ends::~Ends() { abort(); }

std::unique_lock<std::mutex> Ends::lock_if_whole() const {
  std::unique_lock lock(mutex_);
  if (aborting_) fail(ErrorCode::kUnavailable, "NCCL did not finish in time");
  return lock;
}

int Ends::add(const nccl::UniqueId& id, int size, int rank, void* stream) {
  const std::unique_lock lock = lock_if_whole();
  all_.push_back(std::make_unique<nccl::Communicator>(site_.nccl, id, size, rank, stream));
  return static_cast<int>(all_.size()) - 1;
}

bool Ends::is_ready(int index) const {
  return with([&](const All& all) { return all.at(index)->is_ready(); });
}

void Ends::watch(std::optional<Clock::time_point> deadline) {
  const std::unique_lock lock = lock_if_whole();
  deadline_ = deadline;
}

void Ends::abort() {
  const std::lock_guard lock(mutex_);
  aborting_ = true;
  asked_.notify_one();
}

/// The second is counted in looks, so that their owner has it even if the process was stopped.
Ends::All Ends::await_abort() {
  constexpr int kLooks = 10;
  std::unique_lock lock(mutex_);
  for (int late = 0; late < kLooks; late = deadline_ && Clock::now() >= *deadline_ ? late + 1 : 0) {
    if (asked_.wait_for(lock, std::chrono::milliseconds(100), [&] { return aborting_; })) break;
  }
  aborting_ = true;
  return std::move(all_);
}

/// Aborting one can wait for the kernels of the others, so all go at once. It also frees memory,
/// which holds up launches until the device is idle.
void Ends::run() {
  All all = await_abort();
  if (all.empty()) return;
  const auto held = site_.executor.hold_back_shared_gpus();
  std::vector<std::jthread> threads;
  threads.reserve(all.size());
  for (auto& end : all) threads.emplace_back([&end] { end.reset(); });
}

}  // namespace commd::daemon
