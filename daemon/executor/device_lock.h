#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace commd::daemon {

/// Keeps two things apart: NCCL's kernels, which wait for other nodes, and driver calls that wait
/// for all of a device's kernels, such as freeing memory. Such a call also holds up the process's
/// launches. So beside a kernel that waits for a stalled node it would stop every buffer, and two
/// daemons could each hold up the launch that the other waits for.
///
/// Any number of threads may hold one side. A thread that waits for a side holds up nobody.
class DeviceLock {
 public:
  enum Side : std::int8_t { kKernels = 1, kDeviceWaits = -1 };
  using Hold = std::shared_ptr<void>;

  /// Null if the other side is held.
  Hold try_take(Side side);
  Hold take(Side side);
  [[nodiscard]] bool is_held(Side side) const { return holders_ * side > 0; }
  /// Whether a thread is waiting for the kernels to end.
  [[nodiscard]] bool is_wanted() const { return wanted_ > 0; }
  /// Whether kernels that no other node is waiting for should give that thread its turn.
  [[nodiscard]] bool should_yield() const;

 private:
  std::atomic<int> holders_ = 0;  // It has the sign of their side.
  std::atomic<int> wanted_ = 0;
};

}  // namespace commd::daemon
