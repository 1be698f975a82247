// Host memory that a buffer's workers, their kernels and the daemon all map. Kernels touch it only
// after a wait has grown long, since each access from a GPU crosses PCIe. Any worker can write any
// of it, so a reader bounds what it finds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "commd/types.h"
#include "kernels/base/portable.h"
#include "kernels/core/signature.h"

namespace commd {

/// Bit r stands for rank r.
using RankSet = std::uint32_t;

COMMD_HOST_DEVICE constexpr RankSet only(int rank) { return RankSet{1} << rank; }
COMMD_HOST_DEVICE constexpr RankSet first_ranks(int count) { return only(count) - 1; }
COMMD_HOST_DEVICE constexpr bool includes(RankSet ranks, int rank) {
  return (ranks & only(rank)) != 0;
}

/// Who takes part in an elastic buffer's operations. Until the next reset, ranks only drop out.
struct RankMask {
  std::uint64_t bits = 0;

  static RankMask of(std::uint32_t version, RankSet masked_ranks) {
    return {std::uint64_t{version} << 32 | masked_ranks};
  }
  [[nodiscard]] COMMD_HOST_DEVICE std::uint32_t version() const { return bits >> 32; }
  [[nodiscard]] COMMD_HOST_DEVICE RankSet masked_ranks() const {
    return bits & first_ranks(kMaxRanks);
  }
  /// Stands for the wish to mask `ranks`, which lapses when the rank mask changes.
  [[nodiscard]] COMMD_HOST_DEVICE std::uint32_t request(RankSet ranks) const {
    return version() << kMaxRanks | ranks;
  }
};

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
  kSuspended,      ///< A graph was replayed without its memory, or a suspend was forced on traffic.
  kOutgrown,       ///< A graph was replayed that needs more memory than a resize has left.
  kReset,          ///< A reset cut an operation off.
  kBadExpert,      ///< A token, and the id that it has.
  kTooManyTokens,  ///< A peer's token count, and the most that this rank's outputs were made for.
  kTooManyRows,    ///< The rows that came, and those that the outputs have.
  kStaleHandle,
  kOtherPayload,  ///< A peer's planes have other widths or element types.
  kUnpairedHook,  ///< A send and its receive did not alternate.
  kBadOffer,      ///< A peer named memory that is not there.
  kBadRow,        ///< A token, and the expert row that its map names.
  kOtherCounts,   ///< A peer's TokenClaim is not what this rank expects.
  kOtherChoice,   ///< A token, and an id that a combine has for it but its dispatch did not.
  kOtherWeights,  ///< A peer has its expert weights elsewhere in its arena.
  kInterrupted,   ///< A rank gave up a call or a reset that was waiting.
  kRankResets,    ///< A peer is in reset() instead of making the call.
  kMayBeBehind,   ///< A graph was replayed while RankStatus::untold was set.
  kTooManyRefusals,
  kRelay,   ///< An ErrorCode, for the words in StatusPage::note.
  kMasked,  ///< The rank itself is no longer a member. This fails no other.
};

inline constexpr FaultKind kLastFaultKind = FaultKind::kRelay;

struct Fault {
  FaultKind kind = FaultKind::kNone;
  RankSet culprits = 0;
  std::uint64_t operation = 0;
  std::uint64_t timeout_ns = 0;
  Signature own{};
  Signature other{};  ///< Or the two numbers that the kind names.
};

/// Either may be in shared memory.
COMMD_HOST_DEVICE inline void copy_fault(Fault& to, const Fault& from) {
#ifdef __CUDA_ARCH__
  to = from;
#else
  static_assert(sizeof(Fault) % sizeof(std::uint64_t) == 0);
  using Word [[gnu::may_alias]] = std::uint64_t;
  for (std::size_t i = 0; i < sizeof(Fault) / sizeof(Word); ++i) {
    __atomic_store_n(reinterpret_cast<Word*>(&to) + i,
                     __atomic_load_n(reinterpret_cast<const Word*>(&from) + i, __ATOMIC_RELAXED),
                     __ATOMIC_RELAXED);
  }
#endif
}

struct alignas(64) RankStatus {
  /// A value of `usable_bytes` that makes launches wait at the gate.
  static constexpr std::int64_t kHeld = -1;

  std::uint64_t timeout_ns;
  std::uint64_t late;  ///< The last wait to pass kLateAfterNs: operation << 16 | missing ranks.
  std::uint32_t rejections;  ///< Since the last reset. A Signature has only the low bits.
  std::int32_t pid;
  /// For a launch that finds the gate guarded: how much of the slots, or of staging under daemon
  /// launch, is there. 0 if the buffer is suspended.
  std::int64_t usable_bytes;
  std::uint32_t asked_at_guard;  ///< Such a launch sets this before it reads `usable_bytes`.
  std::uint32_t mask_requests;   ///< A RankMask::request(), for a CPU to carry out.
  std::uint64_t gate_answer;     ///< From Gate::obey().
  /// How much this rank has mapped of each slot and arena. A graph knows only its day's sizes.
  std::int64_t mapped_slot_bytes;
  std::int64_t mapped_arena_bytes;
  RankSet mapped_ranks;  ///< Whose slots those are.
  /// Not 0 if, after an operator's reset, this rank has yet to fail the calls that its peers have
  /// dropped. Launches that find the gate guarded must not go on.
  std::uint32_t may_be_behind;
  std::uint64_t spoiled;  ///< The last operation that a mask spoiled, until that is reported.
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
  /// What masking a rank at the deadline may add to a wait.
  static constexpr std::uint64_t kMaskingNs = 2'000'000'000;
  static constexpr int kNoteBytes = 384;

  std::uint32_t abort;  ///< 0, or 1 + the Reporter whose fault failed the buffer.
  RankSet departed;     ///< Ranks that finished their operations and closed.
  RankSet resetting;    ///< Ranks that finished their operations, and wait in reset().
  std::uint64_t mask_bits;
  std::uint32_t masks_lost;  ///< Not 0 if a rank that dies, closes or meets the deadline is masked.
  std::int32_t first_rank;   ///< What users call rank 0 of this node.
  RankStatus ranks[kMaxRanks];
  Fault faults[Reporter::kCount];
  /// The daemon's words about a relayed buffer: its fault, or else the ranks that it waits for.
  char note[kNoteBytes];

  [[nodiscard]] COMMD_HOST_DEVICE bool aborted() const { return load_sys(abort) != 0; }
  [[nodiscard]] COMMD_HOST_DEVICE RankMask rank_mask() const { return {load_sys(mask_bits)}; }
  [[nodiscard]] COMMD_HOST_DEVICE bool has_masked(int rank) const {
    return includes(rank_mask().masked_ranks(), rank);
  }
  /// Whether no operation of `rank` can succeed.
  [[nodiscard]] COMMD_HOST_DEVICE bool stops(int rank) const {
    return aborted() || has_masked(rank);
  }
  [[nodiscard]] COMMD_HOST_DEVICE std::uint64_t wait_limit_ns(int rank) const {
    return load_sys(ranks[rank].timeout_ns) + (load_sys(masks_lost) != 0 ? kMaskingNs : 0);
  }

  /// False, with no change, if no member would be left. Only CPUs change the rank mask.
  bool mask(RankSet masked, int world_size) {
    for (RankMask seen = rank_mask();; seen = rank_mask()) {
      if ((masked & ~seen.masked_ranks()) == 0) return true;
      if ((first_ranks(world_size) & ~seen.masked_ranks() & ~masked) == 0) return false;
      if (mask_from(seen, masked)) return true;
    }
  }
  bool mask_from(RankMask seen, RankSet masked) {
    return compare_and_swap(mask_bits, seen.bits,
                            RankMask::of(seen.version() + 1, seen.masked_ranks() | masked).bits);
  }

  /// Masks the ranks that `rank` has given up waiting for, if it is still a member.
  void apply_mask_request(int rank) {
    const RankMask seen = rank_mask();
    const std::uint32_t request = load_sys(ranks[rank].mask_requests);
    const RankSet masked = request & first_ranks(kMaxRanks) & ~seen.masked_ranks() & ~only(rank);
    if (masked != 0 && request == seen.request(masked) && !includes(seen.masked_ranks(), rank))
      mask_from(seen, masked);
  }

  /// For ranks that have died: masks them if `may_mask`, or else fails the buffer.
  void lose(int reporter, RankSet lost, int world_size, bool may_mask) {
    lost &= ~rank_mask().masked_ranks();
    if (lost != 0 && !(may_mask && mask(lost, world_size)))
      report(reporter, {FaultKind::kRankLost, lost});
  }

  /// For a rank that gives up a call. It is then out of step, as if it had died.
  void abandon(int reporter, int rank, int world_size) {
    if (load_sys(masks_lost) == 0 || !mask(only(rank), world_size))
      report(reporter, {FaultKind::kInterrupted, only(rank)});
  }

  /// The first fault is the cause, so later ones are dropped. Two that race are both first-hand.
  /// A rank that has been masked can no longer fail the others.
  COMMD_HOST_DEVICE void report(int reporter, const Fault& fault) {
    if (aborted() || (reporter != Reporter::kDaemon && has_masked(reporter % kMaxRanks))) return;
    copy_fault(faults[reporter], fault);
    fence_system();
    store_sys(abort, static_cast<std::uint32_t>(reporter + 1));
  }
};

}  // namespace commd
