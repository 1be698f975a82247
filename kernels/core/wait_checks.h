// Whether a long wait should go on. CUDA kernels, host kernels and the client's watchdog all ask
// here, so they fail for the same reasons and in the same words.
#pragma once

#include <cstdint>

#include "kernels/core/gate.h"
#include "kernels/core/status_page.h"

namespace commd {

inline constexpr int kMostRefusalsAhead = 127;

/// The operation that a rank is waiting in.
struct Waiter {
  int rank;
  int world_size;
  std::uint64_t operation;
  Signature signature;

  [[nodiscard]] COMMD_HOST_DEVICE Fault fault(FaultKind kind, RankSet culprits,
                                              std::int64_t first = 0,
                                              std::int64_t second = 0) const {
    return {kind,      culprits,
            operation, 0,
            signature, {static_cast<std::uint64_t>(first), static_cast<std::uint64_t>(second)}};
  }
  [[nodiscard]] COMMD_HOST_DEVICE Fault mismatch(int peer, Signature other) const {
    return {FaultKind::kMismatch, only(peer), operation, 0, signature, other};
  }
};

/// Returns the reason to stop waiting, or a fault of kind kNone. `arrived(peer, signature)` says
/// whether that rank has begun the operation, and if so with what.
template <class Arrived>
COMMD_HOST_DEVICE Fault judge_wait(StatusPage& status, const Waiter& waiter,
                                   std::uint64_t waited_ns, Arrived arrived) {
  // A peer leaves or rejects a call only after its earlier operations are complete. So read those
  // first: if it then still has not arrived, it never will.
  const RankSet departed = load_sys(status.departed);
  const RankSet resetting = load_sys(status.resetting);
  const RankMask rank_mask = status.rank_mask();
  if (includes(rank_mask.masked_ranks(), waiter.rank))
    return waiter.fault(FaultKind::kMasked, only(waiter.rank));
  RankSet rejected = 0;
  COMMD_NO_UNROLL
  for (int peer = 0; peer < waiter.world_size; ++peer) {
    const std::uint32_t count = load_sys(status.ranks[peer].rejections);
    if (static_cast<std::int8_t>(count - waiter.signature.rejections()) > 0) {
      rejected |= only(peer);
    }
  }
  fence_system();

  RankSet missing = 0;
  COMMD_NO_UNROLL
  for (int peer = 0; peer < waiter.world_size; ++peer) {
    if (peer == waiter.rank || includes(rank_mask.masked_ranks(), peer)) continue;
    Signature other = waiter.signature;
    if (!arrived(peer, other)) {
      missing |= only(peer);
    } else if (!(other == waiter.signature)) {
      return waiter.mismatch(peer, other);
    }
  }
  if ((missing & rejected) != 0) return waiter.fault(FaultKind::kRejected, missing & rejected);
  if ((missing & resetting) != 0) return waiter.fault(FaultKind::kRankResets, missing & resetting);
  const bool masks = load_sys(status.masks_lost) != 0;
  if ((missing & departed) != 0 && !masks)
    return waiter.fault(FaultKind::kRankLeft, missing & departed);

  RankStatus& own = status.ranks[waiter.rank];
  if (waited_ns >= kLateAfterNs) store_sys(own.late, (waiter.operation << 16) | missing);
  const std::uint64_t timeout_ns = load_sys(own.timeout_ns);
  const RankSet mask_requests = waited_ns < timeout_ns ? missing & departed : missing;
  if (masks && mask_requests != 0) store_sys(own.mask_requests, rank_mask.request(mask_requests));
  if (waited_ns < status.wait_limit_ns(waiter.rank)) return {};
  Fault timeout = waiter.fault(FaultKind::kTimeout, missing);
  timeout.timeout_ns = timeout_ns;
  return timeout;
}

/// For a launch that found its gate guarded, and would touch `extent_bytes` of the memory that a
/// resize or a suspend can take away. It waits while its process swaps that memory. True if it may
/// go on; if not, the buffer has failed already or `fault` says why it must.
/// `pause()` sleeps briefly and returns the time waited so far.
template <class Pause>
COMMD_HOST_DEVICE bool pass_guard(StatusPage& status, const Waiter& waiter,
                                  std::int64_t extent_bytes, Fault& fault, Pause pause) {
  // The process writes the page and then guards the gate. This has read the gate.
  fence_system();
  RankStatus& own = status.ranks[waiter.rank];
  // The process holds launches and then looks for a knock, so one of the two sees the other.
  store_before_loads(own.asked_at_guard, 1U);
  std::int64_t usable_bytes = 0;
  while ((usable_bytes = load_sys(own.usable_bytes)) == RankStatus::kHeld && !status.aborted()) {
    const std::uint64_t timeout_ns = load_sys(own.timeout_ns);
    if (pause() < timeout_ns) continue;
    fault = waiter.fault(FaultKind::kTimeout, 0);
    fault.timeout_ns = timeout_ns;
    return false;
  }
  fence_system();
  if (status.aborted()) return false;
  if (load_sys(own.may_be_behind) != 0) {
    fault = waiter.fault(FaultKind::kMayBeBehind, only(waiter.rank));
    return false;
  }
  if (usable_bytes > 0 && usable_bytes >= extent_bytes) return true;
  fault = waiter.fault(usable_bytes > 0 ? FaultKind::kOutgrown : FaultKind::kSuspended,
                       only(waiter.rank));
  return false;
}

/// Counts a call that `rank` refused, so that no peer waits for it or pairs it with a later one.
/// Signatures compare these counts in 8 bits, so a rank must not run further ahead than those can
/// show. It gives its peers a moment to refuse the same calls, and otherwise returns a fault.
/// `pause` is as for pass_guard().
template <class Pause>
COMMD_HOST_DEVICE Fault count_refusal(Gate& gate, StatusPage& status, int rank, int world_size,
                                      Pause pause) {
  constexpr std::uint64_t kTimeoutNs = 2'000'000'000;
  const std::uint32_t count = load_sys(status.ranks[rank].rejections) + 1;
  COMMD_NO_UNROLL
  for (int peer = 0; peer < world_size; ++peer) {
    while (static_cast<std::int32_t>(count - load_sys(status.ranks[peer].rejections)) >
               kMostRefusalsAhead &&
           !status.stops(peer) && !includes(load_sys(status.departed), peer)) {
      if (pause() >= kTimeoutNs) return {FaultKind::kTooManyRefusals, only(peer)};
    }
  }
  fetch_xor(gate.state, GateState{load_sys(gate.state)}.next_rejection());
  store_sys(status.ranks[rank].rejections, count);
  return {};
}

}  // namespace commd
