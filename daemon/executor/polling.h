#pragma once

#include <chrono>
#include <thread>

#include "kernels/base/clock.h"

namespace commd::daemon {

/// How a thread keeps looking for work after it has had some, to save the next a wake-up.
struct Polling {
  std::chrono::microseconds duration;
  unsigned polls_per_yield;

  void relax(unsigned polls) const {
    if (polls % polls_per_yield == 0) std::this_thread::yield();
  }
};

}  // namespace commd::daemon
