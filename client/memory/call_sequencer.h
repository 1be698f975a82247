#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>

#include "client/memory/capacity.h"
#include "kernels/base/interruption.h"

namespace commd::client {

/// Numbers a rank's calls, so that all ranks take up a new capacity at the same one, and holds
/// calls while that is being agreed. Thread-safe.
///
/// Each rank reports its count when a change is prepared, and the change applies after the highest.
/// Until the decision, only calls that are the same under either capacity may pass.
class CallSequencer {
 public:
  /// While this is held, no memory goes away.
  class CallGuard {
   public:
    CallGuard(CallSequencer& owner, const Capacity& capacity) : capacity(capacity), owner_(owner) {}
    ~CallGuard();
    CallGuard(const CallGuard&) = delete;
    CallGuard& operator=(const CallGuard&) = delete;

    const Capacity capacity;

   private:
    CallSequencer& owner_;
  };

  struct Count {
    std::uint64_t calls;
    bool busy;  ///< A Pass is out.
  };

  explicit CallSequencer(const Capacity& capacity) : current_(capacity), agreed_(capacity) {}

  /// For a call. `fits(capacity)` says whether a larger capacity would plan it no differently.
  template <class Fits>
  CallGuard admit_call(Fits fits) {
    std::unique_lock lock(mutex_);
    await(lock, [&] {
      take_up_due();
      return hold_ == Hold::kNone ||
             (hold_ == Hold::kOversize && !current_.suspended && fits(current_));
    });
    ++calls_;
    ++calls_since_reset_;
    ++guards_;
    return {*this, current_};
  }

  /// For a call that is being captured. It has no number, since a replacement captures alone, and
  /// so it gets the capacity of the call before, or of a resize or resume of its own since then.
  CallGuard admit_capture();

  /// For any other use of the memory. It gets the latest capacity.
  CallGuard admit_other();
  /// Under a Pass, this is at least as large as the pass's own.
  [[nodiscard]] Capacity latest();

  /// Waits until no change is between its hold and its decision, and returns latest().
  Capacity settled();
  [[nodiscard]] std::uint64_t calls_since_reset();

  Count hold(bool all_calls);
  /// Ends the hold with no change.
  void release();
  void release_from_call(const Capacity& next, std::uint64_t first_call);
  /// For when all ranks are between the same two calls.
  void release_in_step(const Capacity& next);

  /// The sizes as of this rank's last call or resize. Unlike the latest, they are the same on
  /// every rank that has made the same calls.
  [[nodiscard]] Capacity agreed();
  void agree_on(const Capacity& capacity);

 private:
  enum class Hold : std::uint8_t { kNone, kOversize, kAll };

  struct Coming {
    std::uint64_t first_call;
    Capacity capacity;
  };

  [[nodiscard]] const Capacity& newest() const {
    return coming_.empty() ? current_ : coming_.back().capacity;
  }

  template <class Ready>
  void await(std::unique_lock<std::mutex>& lock, Ready ready) {
    while (!ready() && !released_.wait_for(lock, Interruption::kInterval, ready)) {
      lock.unlock();
      Interruption::check();
      lock.lock();
    }
  }
  void take_up_due() {
    for (; !coming_.empty() && coming_.front().first_call <= calls_ + 1; coming_.pop_front()) {
      agreed_ = current_ = coming_.front().capacity;
    }
  }

  std::mutex mutex_;
  std::condition_variable released_;
  Capacity current_;
  Capacity agreed_;
  std::deque<Coming> coming_;
  std::uint64_t calls_ = 0;
  std::uint64_t calls_since_reset_ = 0;
  int guards_ = 0;
  Hold hold_ = Hold::kNone;
};

}  // namespace commd::client
