// The one way in which a kernel waits.
#pragma once

#include <cstdint>

#include "kernels/core/group.h"
#include "kernels/core/ptx.cuh"
#include "kernels/core/wait_checks.h"

namespace commd::gpu {

__device__ inline bool has_failed(const Gate& gate) {
  return GateState{load_sys(gate.state)}.failed();
}

/// Makes every later launch of this rank poison its outputs. True for the first caller.
__device__ inline bool mark_failed(Gate& gate) {
  return !GateState{fetch_or(gate.state, GateState::kFailed)}.failed();
}

__device__ inline void raise_fault(Gate& gate, StatusPage& status, int rank, const Fault& fault) {
  if (mark_failed(gate)) status.report(Reporter::kernel(rank), fault);
}

/// Notes that `half` of an MoE operation has begun. False unless a receive, and nothing else,
/// follows a send.
__device__ inline bool alternate_halves(Gate& gate, Half half) {
  return (atomicExch(&gate.unreceived, half == Half::kSend ? 1 : 0) != 0) ==
         (half == Half::kReceive);
}

/// Whether it is this thread's turn to read the status page, in a wait that began at `start_ns`. Of
/// all the threads that ask, one in each interval does.
__device__ inline bool takes_look(std::uint64_t& looked_ns, std::uint64_t start_ns) {
  constexpr std::int64_t kLookIntervalNs = 500'000;
  const std::uint64_t last_ns = load_sys(looked_ns);
  const std::uint64_t now = now_ns();
  return static_cast<std::int64_t>(now - start_ns) >= kLookIntervalNs &&
         now - last_ns >= kLookIntervalNs && compare_and_swap(looked_ns, last_ns, now);
}

/// Whether that wait may go on. Threads that take no look learn the decision from the gate.
template <class Arrived>
__device__ bool may_keep_waiting(Gate& gate, StatusPage& status, const Waiter& waiter,
                                 std::uint64_t start_ns, Arrived arrived) {
  if (has_failed(gate)) return false;
  if (!takes_look(gate.looked_ns, start_ns)) return true;
  if (status.aborted()) {
    mark_failed(gate);
    return false;
  }
  const Fault fault = judge_wait(status, waiter, now_ns() - start_ns, arrived);
  if (fault.kind == FaultKind::kNone) return true;
  raise_fault(gate, status, waiter.rank, fault);
  return false;
}

/// For waits on the status page: sleeps briefly, and returns the time waited so far.
struct Pause {
  std::uint64_t start_ns = now_ns();

  __device__ std::uint64_t operator()() const {
    constexpr unsigned kPauseNs = 50'000;
    __nanosleep(kPauseNs);
    return now_ns() - start_ns;
  }
};

/// Applies pass_guard(), and fails the rank if that refuses.
__device__ inline bool may_pass_guard(Gate& gate, StatusPage& status, const Waiter& waiter,
                                      std::int64_t extent_bytes) {
  Fault fault;
  if (pass_guard(status, waiter, extent_bytes, fault, Pause())) return true;
  if (mark_failed(gate) && fault.kind != FaultKind::kNone) {
    status.report(Reporter::kernel(waiter.rank), fault);
  }
  return false;
}

/// For a poll: whether all the lanes that make it side by side are ready. Lanes that left a wait
/// one by one would stay apart, and the warp would run all that follows several times.
__device__ __forceinline__ bool together(bool ready) { return __all_sync(__activemask(), ready); }

/// Polls until `ready()`. False if `keep_waiting(polls)`, which is asked now and then, says to
/// stop.
template <class Ready, class KeepWaiting>
__device__ __forceinline__ bool spin_until(Ready ready, KeepWaiting keep_waiting) {
  constexpr unsigned kPollsPerQuestion = 256;
  for (unsigned polls = 1; !ready(); ++polls) {
    if (polls % kPollsPerQuestion == 0 && !keep_waiting(polls)) return false;
  }
  return true;
}

}  // namespace commd::gpu
