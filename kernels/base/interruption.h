// How a blocked CPU thread learns that its caller wants it back.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <mutex>
#include <utility>

namespace commd {

/// While one is in scope, the thread's long waits call `poll` now and then. It ends them by
/// throwing, and from then on every wait in the scope ends with that exception.
class Interruption {
 public:
  /// How often a wait should look.
  static constexpr std::chrono::milliseconds kInterval{50};

  explicit Interruption(std::function<void()> poll)
      : poll_(std::move(poll)), outer_(std::exchange(innermost(), this)) {}
  ~Interruption() { innermost() = outer_; }
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;

  static bool is_possible() { return innermost() != nullptr; }
  /// Polls. This is for code that must finish its own way, and then calls rethrow().
  static bool is_requested() noexcept {
    Interruption* scope = innermost();
    if (scope == nullptr) return false;
    try {
      if (!scope->cause_ && scope->poll_) scope->poll_();
    } catch (...) {
      scope->cause_ = std::current_exception();
    }
    return has_happened();
  }
  static bool has_happened() noexcept { return is_possible() && innermost()->cause_; }
  static void rethrow() {
    if (has_happened()) std::rethrow_exception(innermost()->cause_);
  }
  /// Polls, and throws.
  static void check() {
    if (is_requested()) rethrow();
  }

 private:
  static Interruption*& innermost() {
    thread_local Interruption* scope = nullptr;
    return scope;
  }

  std::function<void()> poll_;
  Interruption* outer_;
  std::exception_ptr cause_;
};

/// Takes a timed mutex, unless the thread is interrupted first.
template <class Mutex>
std::unique_lock<Mutex> lock_interruptibly(Mutex& mutex) {
  std::unique_lock lock(mutex, std::try_to_lock);
  // On the system clock, since ThreadSanitizer does not know the call that the steady one needs.
  while (!lock && !lock.try_lock_until(std::chrono::system_clock::now() + Interruption::kInterval))
    Interruption::check();
  return lock;
}

}  // namespace commd
