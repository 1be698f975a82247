// Whether a long wait should go on. CUDA kernels, host kernels and the client's watchdog all ask
// here, so they fail for the same reasons and in the same words.
#pragma once

#include <cstdint>

#include "kernels/core/status_page.h"

namespace commd {

/// The operation that a rank is waiting in.
struct Waiter {
  int rank;
  int world_size;
  std::uint64_t operation;
  Signature signature;

  [[nodiscard]] COMMD_HOST_DEVICE Fault fault(FaultKind kind, RankSet culprits) const {
    return {kind, culprits, operation, 0, signature, {}};
  }
  [[nodiscard]] COMMD_HOST_DEVICE Fault mismatch(int peer, Signature other) const {
    return {FaultKind::kMismatch, RankSet{1} << peer, operation, 0, signature, other};
  }
};

/// Returns the reason to stop waiting, or a fault of kind kNone. `arrived(peer, signature)` says
/// whether that rank has begun the operation, and if so with what.
template <class Arrived>
COMMD_HOST_DEVICE Fault judge_wait(StatusPage& status, const Waiter& waiter,
                                   std::uint64_t waited_ns, Arrived arrived) {
  // A peer leaves or rejects a call only after its earlier operations are complete. So read those
  // first: if it then still has not arrived, it never will.
  const RankSet departed = load_shared(status.departed);
  RankSet rejected = 0;
  COMMD_NO_UNROLL
  for (int peer = 0; peer < waiter.world_size; ++peer) {
    const std::uint32_t count = load_shared(status.ranks[peer].rejections);
    if (static_cast<std::int8_t>(count - waiter.signature.rejections()) > 0) {
      rejected |= RankSet{1} << peer;
    }
  }
  fence_system();

  RankSet missing = 0;
  COMMD_NO_UNROLL
  for (int peer = 0; peer < waiter.world_size; ++peer) {
    if (peer == waiter.rank) continue;
    Signature other = waiter.signature;
    if (!arrived(peer, other)) {
      missing |= RankSet{1} << peer;
    } else if (!(other == waiter.signature)) {
      return waiter.mismatch(peer, other);
    }
  }
  if ((missing & rejected) != 0) return waiter.fault(FaultKind::kRejected, missing & rejected);
  if ((missing & departed) != 0) return waiter.fault(FaultKind::kRankLeft, missing & departed);

  RankStatus& own = status.ranks[waiter.rank];
  if (waited_ns >= kLateAfterNs) store_shared(own.late, (waiter.operation << 16) | missing);
  const std::uint64_t timeout_ns = load_shared(own.timeout_ns);
  if (waited_ns < timeout_ns) return {};
  Fault timeout = waiter.fault(FaultKind::kTimeout, missing);
  timeout.timeout_ns = timeout_ns;
  return timeout;
}

}  // namespace commd
