#include "daemon/executor/device_lock.h"

#include <thread>

#include "kernels/base/clock.h"

namespace commd::daemon {

DeviceLock::Hold DeviceLock::try_take(Side side) {
  for (int holders = holders_; holders * side >= 0;) {
    if (holders_.compare_exchange_weak(holders, holders + side))
      return {this, [side](DeviceLock* lock) { lock->holders_ -= side; }};
  }
  return nullptr;
}

/// Kernels may overlap for ever. But one may also be stuck, so the others only pause now and then.
bool DeviceLock::should_yield() const {
  using namespace std::chrono_literals;
  return is_wanted() && Clock::now().time_since_epoch() % 125ms < 25ms;
}

DeviceLock::Hold DeviceLock::take(Side side) {
  constexpr std::chrono::microseconds kPause{100};
  // The gaps in busy traffic are too short to be found.
  if (side == kKernels && is_wanted() && holders_ == 0) std::this_thread::sleep_for(3 * kPause);
  const int wants = side == kDeviceWaits ? 1 : 0;
  wanted_ += wants;
  Hold hold;
  while (!(hold = try_take(side))) std::this_thread::sleep_for(kPause);
  wanted_ -= wants;
  return hold;
}

}  // namespace commd::daemon
