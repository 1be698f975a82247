#include "client/memory/call_sequencer.h"

namespace commd::client {

CallSequencer::CallGuard::~CallGuard() {
  const std::lock_guard lock(owner_.mutex_);
  --owner_.guards_;
}

CallSequencer::CallGuard CallSequencer::admit_capture() {
  std::unique_lock lock(mutex_);
  await(lock, [&] { return hold_ != Hold::kAll; });
  ++guards_;
  const Capacity* capacity = &current_;
  for (const Coming& next : coming_) {
    if (capacity->suspended || !capacity->covers(agreed_)) capacity = &next.capacity;
  }
  return {*this, *capacity};
}

CallSequencer::CallGuard CallSequencer::admit_other() {
  std::unique_lock lock(mutex_);
  await(lock, [&] { return hold_ != Hold::kAll; });
  ++guards_;
  return {*this, newest()};
}

Capacity CallSequencer::latest() {
  const std::lock_guard lock(mutex_);
  return newest();
}

Capacity CallSequencer::settled() {
  std::unique_lock lock(mutex_);
  await(lock, [&] { return hold_ == Hold::kNone; });
  return newest();
}

std::uint64_t CallSequencer::calls_since_reset() {
  const std::lock_guard lock(mutex_);
  return calls_since_reset_;
}

CallSequencer::Count CallSequencer::hold(bool all_calls) {
  const std::lock_guard lock(mutex_);
  hold_ = all_calls ? Hold::kAll : Hold::kOversize;
  return {calls_, guards_ > 0};
}

void CallSequencer::release() {
  const std::lock_guard lock(mutex_);
  hold_ = Hold::kNone;
  released_.notify_all();
}

void CallSequencer::release_from_call(const Capacity& next, std::uint64_t first_call) {
  {
    const std::lock_guard lock(mutex_);
    coming_.push_back({first_call, next});
  }
  release();
}

void CallSequencer::release_in_step(const Capacity& next) {
  {
    const std::lock_guard lock(mutex_);
    coming_.clear();
    calls_ = 0;
    if (next.generation != current_.generation) calls_since_reset_ = 0;
    agreed_ = current_ = next;
  }
  release();
}

void CallSequencer::agree_on(const Capacity& capacity) {
  const std::lock_guard lock(mutex_);
  agreed_ = capacity;
}

Capacity CallSequencer::agreed() {
  const std::lock_guard lock(mutex_);
  return agreed_;
}

}  // namespace commd::client
