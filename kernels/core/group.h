#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/gate.h"
#include "kernels/core/status_page.h"

namespace commd {

/// How ranks meet on the host backend, zero at first.
struct alignas(64) HostBarrier {
  // A group uses those in the slot of its first member.
  std::uint64_t reached[kMaxRanks];  ///< operation << 32 | barriers so far
  std::uint32_t bell;                ///< Waiters sleep on this.
  std::uint32_t sleepers;
  /// Whom each peer took for the members, written before its header.
  RankSet views[kMaxRanks];
};

/// Which tokens a peer takes to pass between it and this rank, in a gather or a scatter. Most
/// operations leave it alone, so its words carry more of the operation number than Tagged ones.
struct alignas(16) TokenClaim {
  std::uint64_t first;
  std::uint64_t count;

  COMMD_HOST_DEVICE void write(std::uint64_t operation, int first_token, int tokens) {
    store_sys(first, word(operation, first_token));
    store_sys(count, word(operation, tokens));
  }

  /// False until both words of `operation` are there.
  COMMD_HOST_DEVICE bool read(std::uint64_t operation, int& first_token, int& tokens) const {
    const std::uint64_t seen_first = load_sys(first) - word(operation, 0);
    const std::uint64_t seen_count = load_sys(count) - word(operation, 0);
    first_token = static_cast<int>(seen_first);
    tokens = static_cast<int>(seen_count);
    return seen_first <= kMaxTokens && seen_count <= kMaxTokens;
  }

 private:
  /// Never that of a fresh slot, whether its bits are zeros or ones.
  static COMMD_HOST_DEVICE std::uint64_t word(std::uint64_t operation, int value) {
    return operation << 32 | static_cast<std::uint32_t>(value + 1);
  }
};

/// How many rows of the slot a block goes round when it has many to send.
inline constexpr int kRingTurns = 4;

/// Memory that peers write into. A rank has two slots and operations alternate between them. Two
/// are enough: a peer can start operation n + 2 only after it has this rank's header of n + 1,
/// which is sent when n has finished here.
///
/// A slot starts out filled with kFillByte, and its payload returns to that after each use.
struct Slot {
  static constexpr std::int64_t kStrideBytes = 64 * kMiB;  ///< Address space, whatever the size.
  static constexpr std::int64_t kMaxBytes = 30 * kMiB;     ///< For all-reduces.
  static constexpr std::int64_t kPayloadOffset = 256 * kKiB;
  static constexpr std::uint8_t kFillByte = 0xFF;
  static constexpr int kMaxSplitBlocks = 256;
  static constexpr int kMaxSplitPartials = 128;
  static constexpr int kBallotWords = 32;

  /// The daemon's kernels keep their gate here, out of the workers' reach. Zero at first.
  Gate daemon_gate;
  HostBarrier barrier;
  /// In the first slot, zero at first: a peer no longer waits for this rank. See follow_mask().
  std::uint32_t shut_out;
  /// Where the daemon's kernels agree to run one more operation. Zero at first.
  alignas(256) std::uint64_t ballot[kBallotWords];
  alignas(256) Header headers[kMaxRanks];
  /// Steps so far of the blocks of one index; entry [block][rank] is that rank's count. See Ring.
  alignas(256) std::uint32_t steps[kMaxBlocks][kMaxRanks];
  /// Parts of a row's totals, passed between this rank's blocks when they share the row.
  std::uint32_t partials[kMaxSplitBlocks][kMaxSplitPartials];
  TokenClaim claims[kMaxRanks];
  /// From each rank of a streamed sum: the operation's number above an InputOffer.
  std::uint64_t input_offers[kMaxRanks];

  COMMD_HOST_DEVICE std::byte* payload() {
    return reinterpret_cast<std::byte*>(this) + kPayloadOffset;
  }
};
static_assert(sizeof(Slot) <= Slot::kPayloadOffset);

/// Counts for the metrics. Each rank has a word for the choices that it dropped because their
/// expert was on no member, and then one for the tokens of each of its experts.
struct ExpertLoads {
  std::uint64_t words[kMaxRanks + kMaxExperts];

  static COMMD_HOST_DEVICE constexpr int start(int rank, int first_expert) {
    return rank + first_expert;
  }
};

/// One rank's view of a buffer, as addresses in the launching process.
struct Group {
  std::byte* slots = nullptr;  ///< Every rank's two slots, Slot::kStrideBytes apart.
  Gate* gate = nullptr;
  StatusPage* status = nullptr;
  std::int64_t slot_bytes = 0;
  int rank = 0;
  int world_size = 1;
  /// Whether the kernels follow the rank mask. The daemon does so for its own, in `masked ranks`.
  bool elastic = false;
  RankSet masked_ranks = 0;
  std::uint64_t* spoiled = nullptr;  ///< The worker's RankStatus::spoiled.
  std::uint64_t* loads = nullptr;    ///< Optional; see ExpertLoads.
  /// Optional: two slots, a store to which lands in those of every rank.
  std::byte* multicast = nullptr;

  static COMMD_HOST_DEVICE constexpr std::int64_t slot_offset(int rank, int parity) {
    return (2 * rank + parity) * Slot::kStrideBytes;
  }
  [[nodiscard]] COMMD_HOST_DEVICE Slot& slot(int owner, std::uint64_t operation) const {
    return *reinterpret_cast<Slot*>(slots + slot_offset(owner, static_cast<int>(operation & 1)));
  }
  [[nodiscard]] std::int64_t payload_bytes() const { return slot_bytes - Slot::kPayloadOffset; }
};

/// Reads the headers that peers have sent to `group`'s rank, as judge_wait() asks for them.
struct ArrivedHeaders {
  const Group& group;
  std::uint64_t operation;

  COMMD_HOST_DEVICE bool operator()(int peer, Signature& signature) const {
    return group.slot(group.rank, operation).headers[peer].read(operation, signature);
  }
};

/// One operation may be two launches, with other work between them. Peers cannot tell.
enum class Half : std::uint8_t { kWhole, kSend, kReceive };

/// How an operation that the daemon runs tells the worker. Empty for an inline launch.
struct Completion {
  /// For a worker's kernel: each block that succeeds adds its GateState::share() here.
  std::uint64_t* shares = nullptr;
  /// For a worker's stream: the high half becomes 1, and on success the low half `number`.
  std::uint64_t* answer = nullptr;
  std::uint32_t number = 0;

  [[nodiscard]] COMMD_HOST_DEVICE bool is_wanted() const {
    return shares != nullptr || answer != nullptr;
  }
};

/// The part of a GPU that one rank may count on. All ranks of a buffer must use the same.
struct GpuShare {
  int sm_count = 0;
  int ranks_per_gpu = 1;
  int reserved_sms = 0;  ///< Held by kernels that wait for this one.
  /// Whether a kernel may start while a peer is still running other work, as under inline launch.
  bool waits_for_late_ranks = false;
  /// The most of a slot that an MoE call goes round. Its grid is cut to this.
  std::int64_t ring_bytes = 20 * kMiB;
};

}  // namespace commd
