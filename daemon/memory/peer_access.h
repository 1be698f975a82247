#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "kernels/base/clock.h"
#include "proto/platform/platform.h"

namespace commd::daemon {

/// Which GPUs can use each other's memory. The driver's word is not enough: behind an IOMMU or ACS
/// it says yes, and the stores vanish. Thread-safe.
///
/// `devices` has each rank's, or kNoDevice.
class PeerAccess {
 public:
  explicit PeerAccess(const Platform& platform) : platform_(platform) {}

  /// Tries the pairs that have not been tried lately, which takes some seconds. A pair that works
  /// is never tried again. For one that cannot be tried, the driver's word stands.
  void try_pairs(std::span<const int> devices, const std::atomic<bool>& stopping);

  /// Names two ranks of which one cannot reach the other, and why. Empty if there are none.
  [[nodiscard]] std::string find_gap(std::span<const int> devices) const;
  /// The same, by the driver's word alone.
  [[nodiscard]] std::string find_claimed_gap(std::span<const int> devices) const;

 private:
  using Pair = std::pair<int, int>;  // The user of the memory, and its owner.

  struct Finding {
    std::string failure;  ///< Empty if it passed, or could not be tried.
    Clock::time_point expires;
  };

  const Platform& platform_;
  std::mutex probing_;
  mutable std::mutex mutex_;
  std::map<Pair, Finding> findings_;
};

/// Whether any two ranks have different GPUs.
bool spans_gpus(std::span<const int> devices);

}  // namespace commd::daemon
