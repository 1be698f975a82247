// Host memory that a buffer's workers, their kernels and the daemon all map. Kernels touch it only
// after a wait has grown long, since each access from a GPU crosses PCIe. Any worker can write any
// of it, so a reader bounds what it finds.
#pragma once

#include <cstdint>

#include "commd/types.h"
#include "kernels/core/portable.h"
#include "kernels/core/signature.h"

namespace commd {

/// Bit r stands for rank r.
using RankSet = std::uint32_t;

enum class FaultKind : std::uint32_t {  // NOLINT(performance-enum-size): a shared layout
  kNone,
  kTimeout,
  kMismatch,
  kRejected,       ///< A peer refused its own arguments.
  kRankLeft,       ///< A peer closed the buffer instead of making the call.
  kRankLost,       ///< A peer's lease ended without a goodbye.
  kConcurrentUse,  ///< Two launches of one rank overlapped.
  kDestroyed,
  kDaemonLost,
  kBadPost,  ///< The daemon refused a posted descriptor.
  kLaunchFailed,
};

struct Fault {
  FaultKind kind = FaultKind::kNone;
  RankSet culprits = 0;
  std::uint64_t operation = 0;
  std::uint64_t timeout_ns = 0;
  Signature own{};
  Signature other{};
};

struct alignas(64) RankStatus {
  std::uint64_t timeout_ns;
  std::uint64_t late;  ///< The last wait to pass kLateAfterNs: operation << 16 | missing ranks.
  std::uint32_t rejections;
  std::int32_t pid;
  std::uint32_t drained;  ///< Its gate is closed, with no kernel inside.
};

inline constexpr std::uint64_t kLateAfterNs = 10'000'000'000;

/// Who writes a Fault. Each has a record to itself, as atomics do not cross PCIe.
struct Reporter {
  static constexpr int kDaemon = 2 * kMaxRanks;
  static constexpr int kCount = kDaemon + 1;
  static COMMD_HOST_DEVICE constexpr int kernel(int rank) { return rank; }
  static constexpr int client(int rank) { return kMaxRanks + rank; }
};

struct StatusPage {
  std::uint32_t abort;      ///< 0, or 1 + the Reporter whose fault ended the buffer.
  RankSet departed;         ///< Ranks that finished their operations and closed.
  std::uint32_t destroyed;  ///< Asks workers to give their memory back.
  RankStatus ranks[kMaxRanks];
  Fault faults[Reporter::kCount];

  [[nodiscard]] COMMD_HOST_DEVICE bool aborted() const { return load_shared(abort) != 0; }

  /// The first fault is the cause, so later ones are dropped. Two that race are both first-hand.
  COMMD_HOST_DEVICE void report(int reporter, const Fault& fault) {
    if (aborted()) return;
    faults[reporter] = fault;
    fence_system();
    store_shared(abort, static_cast<std::uint32_t>(reporter + 1));
  }
};

}  // namespace commd
