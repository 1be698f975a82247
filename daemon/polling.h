#pragma once

#include <chrono>
#include <thread>

namespace commd::daemon {

using Clock = std::chrono::steady_clock;

/// How a thread keeps looking for work after it has had some, to save the next a wake-up.
struct Polling {
  std::chrono::microseconds duration;
  unsigned polls_per_yield;

  void relax(unsigned polls) const {
    if (polls % polls_per_yield == 0) std::this_thread::yield();
  }
};

}  // namespace commd::daemon
