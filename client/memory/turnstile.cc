#include "client/memory/turnstile.h"

namespace commd::client {

Turnstile::Pass::~Pass() {
  const std::lock_guard lock(owner_.mutex_);
  --owner_.passes_;
}

Turnstile::Pass Turnstile::admit_capture() {
  std::unique_lock lock(mutex_);
  await(lock, [&] { return hold_ != Hold::kAll; });
  ++passes_;
  const Capacity* capacity = &current_;
  for (const Coming& next : coming_) {
    if (capacity->suspended || !capacity->covers(agreed_)) capacity = &next.capacity;
  }
  return {*this, *capacity};
}

Turnstile::Pass Turnstile::admit_other() {
  std::unique_lock lock(mutex_);
  await(lock, [&] { return hold_ != Hold::kAll; });
  ++passes_;
  return {*this, newest()};
}

Capacity Turnstile::latest() {
  const std::lock_guard lock(mutex_);
  return newest();
}

Capacity Turnstile::settled() {
  std::unique_lock lock(mutex_);
  await(lock, [&] { return hold_ == Hold::kNone; });
  return newest();
}

std::uint64_t Turnstile::calls_since_reset() {
  const std::lock_guard lock(mutex_);
  return calls_since_reset_;
}

Turnstile::Count Turnstile::hold(bool all_calls) {
  const std::lock_guard lock(mutex_);
  hold_ = all_calls ? Hold::kAll : Hold::kOversize;
  return {calls_, passes_ > 0};
}

void Turnstile::release() {
  const std::lock_guard lock(mutex_);
  hold_ = Hold::kNone;
  released_.notify_all();
}

void Turnstile::release_from_call(const Capacity& next, std::uint64_t first_call) {
  {
    const std::lock_guard lock(mutex_);
    coming_.push_back({first_call, next});
  }
  release();
}

void Turnstile::release_in_step(const Capacity& next) {
  {
    const std::lock_guard lock(mutex_);
    coming_.clear();
    calls_ = 0;
    if (next.generation != current_.generation) calls_since_reset_ = 0;
    agreed_ = current_ = next;
  }
  release();
}

void Turnstile::agree_on(const Capacity& capacity) {
  const std::lock_guard lock(mutex_);
  agreed_ = capacity;
}

Capacity Turnstile::agreed() {
  const std::lock_guard lock(mutex_);
  return agreed_;
}

}  // namespace commd::client
