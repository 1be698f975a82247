#pragma once

#include <atomic>
#include <cstdint>

#include "kernels/core/group.h"
#include "kernels/core/wait_checks.h"
#include "proto/ipc/mailbox.h"

namespace commd {

/// The decision on the latest change to a buffer. Whoever settles it first settles it for all.
struct ChangeDecision {
  enum State : std::uint8_t { kAborted, kPending, kCommitted };

  std::uint64_t word;
  /// The ranks' first call to which a change that was taken applies.
  std::uint64_t first_call;

  /// Returns the new change's number.
  std::uint64_t open() {
    const std::uint64_t number = (load_sys(word) >> 2) + 1;
    store_sys(word, encode(number, kPending));
    return number;
  }
  /// Gives the change the state `wanted`, unless it has a decision. True if it was taken.
  bool settle(std::uint64_t number, State wanted) {
    compare_and_swap(word, encode(number, kPending), encode(number, wanted));
    return load_sys(word) == encode(number, kCommitted);
  }

 private:
  static std::uint64_t encode(std::uint64_t number, State state) { return number << 2 | state; }
};

/// What a worker would lose if memory went away, so that the daemon can refuse in time.
struct MemoryInUse {
  /// The live graph that reaches furthest into the slots or staging, and its call.
  std::int64_t captured_bytes;
  Signature captured_call;
  /// How much of a slot the daemon needs to run the MoE calls in live graphs.
  std::int64_t served_slot_bytes;
  /// How far into the arena tensors have been handed out.
  std::int64_t pinned_bytes;
  /// How far the addresses that it reserved let those two regions grow.
  std::int64_t staging_room_bytes;
  std::int64_t arena_room_bytes;
};

/// Where a worker was when a reset drained it.
struct StopRecord {
  std::uint64_t revision;  ///< Of that reset.
  std::uint64_t completed;
  std::int64_t step;
  std::int64_t calls;  ///< Since the last reset, with those that failed.
  std::uint32_t has_step;
  std::uint32_t missed_fault;  ///< 1 if it has had neither an error nor poisoned outputs.
};

/// A worker's latest requests to grow, as the daemon noted them; see daemon/buffer/growth_log.h.
struct GrowthLog {
  static constexpr int kLength = 16;

  struct Entry {
    std::uint64_t request;  ///< A digest, or 0.
    std::uint64_t calls;
  };

  std::uint32_t count;
  Entry entries[kLength];
};

/// A buffer's host memory, which all of its processes map. Zero at first.
struct SharedPage {
  static constexpr std::int64_t kBytes = 768 * kKiB;

  /// How long a worker of a failed buffer still waits for an operation that is_running().
  static constexpr std::uint64_t kGraceNs = 1'000'000'000;

  StatusPage status;
  alignas(64) std::uint32_t started;
  /// Not 0 while the daemon's kernels may start later operations by themselves.
  std::uint32_t lingers;
  alignas(64) ChangeDecision change;
  RankSet announced;  ///< Ranks whose presence can be looked up; see presence.h.
  RankSet waiting;    ///< Ranks for which a worker waits to be let in.
  MemoryInUse memory_in_use[kMaxRanks];
  GrowthLog growths[kMaxRanks];
  Mailbox mailboxes[kMaxRanks];
  /// The host backend's gates. For a GPU, a copy that the worker refreshes now and then.
  Gate gates[kMaxRanks];
  ExpertLoads loads;  ///< Likewise.
  /// How many experts `loads` is laid out for, if the workers' calls say that. Otherwise 0.
  std::int32_t called_experts;
  /// By the rank's number over all nodes. The daemon fills in those of other nodes.
  StopRecord stops[kMaxWorld];
  std::uint64_t traded_stops;  ///< The revision for which it has.

  /// The daemon announces an operation and then reads the abort word; a worker does the reverse.
  /// So either the operation never starts, or the worker knows not to reuse its operands yet.
  bool try_start(std::uint32_t operation) {
    std::atomic_ref(started).exchange(operation);
    if (std::atomic_ref(status.abort).load() == 0) return true;
    store_sys(started, operation - 1);
    return false;
  }

  /// For a worker that has seen the abort word set, and whose post is not complete. Kernels linger
  /// only for workers that wait on the GPU.
  COMMD_HOST_DEVICE bool is_running(std::uint32_t operation) {
#ifdef __CUDA_ARCH__
    fence_system();
    if (load_sys(lingers) != 0) return true;
    fence_system();
    return load_sys(started) == operation;
#else
    return std::atomic_ref(started).fetch_add(0) == operation;
#endif
  }
};
static_assert(sizeof(SharedPage) <= SharedPage::kBytes);

/// Whether a CPU thread may go on waiting for the daemon to run a post. Reports the fault if not.
bool may_await_daemon(SharedPage& page, const Waiter& waiter, std::uint64_t waited_ns);

}  // namespace commd
