#pragma once

#include <cstdint>

#include "kernels/moe/exchange.h"
#include "kernels/moe/op.h"

namespace commd {

/// A block plans one wave at a time, in shared memory.
inline constexpr int kMaxWaveTokens = 256;  ///< Of all ranks together.
inline constexpr int kMaxWaveChoices = 1024;
/// A block stages a wave this many steps before it pulls it.
inline constexpr int kLeadWaves = 2;

/// Each block that plans a balanced dispatch reads the counts of all the others.
inline constexpr int kBalanceBlocks = 4;

inline constexpr int kMoeWarps = 24;
inline constexpr int kDataWarps = kMoeWarps - 1;  ///< Of a call that is pushed.
/// So many warps of a block do one task of a pushed dispatch's bookkeeping.
inline constexpr int kTaskWarps = 12;

/// The part of a MoePlan for the transports that push.
struct PushPlan {
  // The most tokens that a rank may have, for each of the Ways. -1 if it cannot take that way.
  int inbox_tokens = -1;
  int direct_tokens = -1;
  int few_tokens = -1;

  unsigned own_ways;
  int items;          ///< The pieces of a dispatch's tokens, or the sweeps of a combine's.
  int first_speaker;  ///< The blocks from this one on send the message.
  int choices;        ///< That follow the notice.
  int inbox_pieces;   ///< Of each source.
  Divisor pieces;     ///< Of a token; see TokenPiece.
  int scale_lanes;    ///< That carry the scales which are made of their piece.
  int last_plane;
  int most_tokens;    ///< That any rank can have in a dispatch.
  int bitmap_words;   ///< That a dispatch can use.
  int marking_tasks;  ///< That mark the rows which are not in use.
  Divisor sweeps;     ///< Of a row of a combine.
  int warp_sweeps;    ///< How many of its output's each warp sums.
  Divisor larger;     ///< The experts of the first ranks,
  Divisor smaller;    ///< and of the others.
  Notice notice;      ///< Without what only the kernel knows.

  [[nodiscard]] COMMD_HOST_DEVICE unsigned ways(int tokens) const {
    return (tokens <= inbox_tokens ? Ways::kInbox : 0) |
           (tokens <= direct_tokens ? Ways::kDirect : 0) |
           (tokens <= few_tokens ? Ways::kFewRows : 0);
  }
};

/// How a call is laid over blocks and the slot, with what the kernels would otherwise work out.
struct MoePlan {
  // These depend only on what ranks agree on.
  Divisor blocks;
  Divisor wave_tokens;
  Divisor in_place_wave_tokens;  ///< For a combine in which no rank stages anything.
  int record_bytes;              ///< A staged token: its planes, each padded to whole packets.
  int plane_starts[kMaxPlanes + 1];
  int wire_bytes[kMaxPlanes];
  int output_bytes[kMaxPlanes];
  Divisor ranks;
  Divisor top_k;
  Divisor stage_pieces;  ///< Of a row, on a GPU.
  Divisor pull_pieces;
  int columns;        ///< Of MoeSlot::counts.
  int counts_stride;  ///< From one source's to the next.

  // These are the rank's own.
  int input_bytes;  ///< A row of the first plane.
  int first_waves;  ///< Staged before the peers are heard.
  int ring_waves;
  Offer offer;                ///< For rank 0, and without what only the kernel knows.
  std::int64_t table_stride;  ///< From what is offered to one rank to what is to the next.
  std::int64_t rows_stride;
  std::int64_t extent_bytes;
  ExpertRanges ranges;
  int first_expert;
  int local_experts;
  int run_rows;
  std::uint32_t seal;
  HandleLayout handle;
  ExpertIds ids;
  std::int64_t weights_offset;  ///< For a prefetch: of the input, in every rank's arena.
  std::int64_t poisoned_bytes[MoeOp::kOperands - MoeOp::kOutput];
  PushPlan push;

  [[nodiscard]] COMMD_HOST_DEVICE bool is_in_place() const { return offer.ring_tokens == 0; }
  /// A dispatch of so few tokens stages them all at once.
  [[nodiscard]] COMMD_HOST_DEVICE bool is_short(int tokens) const {
    return blocks.ceiling(tokens) <= kRingTurns * wave_tokens.value;
  }
  /// The place on this rank of any number, or -1 if that is no expert of this rank.
  [[nodiscard]] COMMD_HOST_DEVICE int local_of(int expert) const {
    return expert >= first_expert && expert < first_expert + local_experts ? expert - first_expert
                                                                           : -1;
  }
  /// ExpertRanges::owner(), without dividing.
  [[nodiscard]] COMMD_HOST_DEVICE int owner_of(int expert) const {
    return greater(push.larger.quotient(expert),
                   push.smaller.quotient(greater(expert - ranges.extra, 0)));
  }
  [[nodiscard]] COMMD_HOST_DEVICE Offer offer_to(int peer) const {
    Offer made = offer;
    made.table_offset += peer * table_stride;
    made.rows_offset += peer * rows_stride;
    return made;
  }
};

/// A row that a combine adds to a sum.
struct Term {
  const std::byte* row;
  float weight;
};

/// Only what follows from `op` alone: its records, experts and handle.
MoePlan plan_records(const MoeOp& op);

/// `share` has no SMs on the host. A `split` call stages all that the slot holds before it pulls.
/// Throws kInvalidArgument if the slot is too small.
MoePlan make_plan(const MoeOp& op, const Group& group, const GpuShare& share,
                  const PeerArenas& arenas, bool split);

/// That a peer has sent does not show that its receive has SMs, since any rank may split its call.
/// On a shared GPU, a dependent kernel could take those.
inline Release safe_release(const MoeOp& op, const GpuShare& share) {
  return share.ranks_per_gpu > 1 ? Release::kAtExit : op.earliest_release;
}

/// Buffers have this much room beside each row, for its scales and extras.
inline constexpr std::int64_t kMoeSideBytes = 256;

/// A GpuShare::ring_bytes that leaves a third of such a slot's room to a call's tables.
std::int64_t ring_bytes_within(std::int64_t slot_bytes);

/// The size of each of a rank's two slots.
std::int64_t moe_slot_bytes(Role role, int world_size, std::int64_t max_tokens,
                            std::int64_t row_bytes, int top_k);

}  // namespace commd
