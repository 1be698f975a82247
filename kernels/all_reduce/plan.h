#pragma once

#include <cstdint>
#include <optional>

#include "kernels/all_reduce/op.h"
#include "kernels/core/group.h"

namespace commd::gpu {

inline constexpr int kMaxBlockThreads = 512;  ///< Helpers apart.
inline constexpr int kThreadsPerSm = 1024;    ///< With the kernels' 64 registers a thread.
inline constexpr int kLinePackets = 8;        ///< Senders never share a 128-byte line.

inline constexpr int kStreamTilePackets = 2;

/// For a call of one tile a thread. Two-shot is faster streamed than with two.
constexpr int most_tile_packets(Algorithm algorithm) {
  return algorithm == Algorithm::kOneShot ? 2 : 1;
}

/// How a call is laid over thread blocks and slots. It depends only on what ranks agree on.
///
/// A block is one team of threads, or a few side by side if rows are short. Team t of block (x, y)
/// takes part y of row x * teams + t and of every `row_step` rows after. It goes round kRingTurns
/// rows of the slot, likewise `row_step` apart, so it only ever reuses its own.
struct Plan {
  Algorithm algorithm;
  int teams;
  int threads;         ///< Of a team, that hold tiles.
  int helper_threads;  ///< A streaming team's further threads: those that sum, then one warp.
  int summing_threads;
  int only_tile_packets;  ///< 1 or 2 if that is all a thread has to do, or else 0.
  int rows;               ///< Without a norm, a row need not be a token.
  int row_elements;
  int row_packets;
  int row_step;
  int block_rows;      ///< The grid is this by `parts`. Blocks beyond `row_step` have no rows.
  int fixed_channels;  ///< The streaming blocks after so many are spare ones; see channels.cuh.
  int parts;
  int part_packets;
  int slot_rows;
  int piece_packets;     ///< What one sender has of a slot row: a row (one-shot) or a segment.
  int slot_row_packets;  ///< Ends in a piece for the rank's own input, if that is finalized.
  std::uint32_t piece_reciprocal;  ///< 2^32 / piece_packets, rounded up.
  float inverse_row_elements;
  bool odd_groups;  ///< The values that share a scale are not an aligned run of a warp's lanes.
  bool has_one_peer;
  bool fits_clusters;  ///< A row's parts have totals to share, and may be launched as a cluster.
  /// An empty operation comes first, in which the ranks wait for each other in one block each.
  bool meets_first;

  bool operator==(const Plan&) const = default;
};

Plan make_plan(const AllReduceOp& op, const Group& group, const GpuShare& share);

/// How a streamed sum goes if every rank's input can be read where it is; see in_place.cuh. It
/// keeps the plan's grid, and touches no more of a slot.
struct InPlacePlan {
  int segment_packets;               ///< What one rank sums of each row.
  std::uint32_t segment_reciprocal;  ///< 2^32 / segment_packets, rounded up.
  int round_turns;                   ///< A team's rows from one flag to the next.
};

/// Empty if the call is too small to gain by that.
std::optional<InPlacePlan> plan_in_place(const AllReduceOp& op, const Plan& plan, int world_size);

/// Whether some row of an operand is not whole, aligned packets. Ranks may differ in this.
bool is_ragged(const AllReduceOp& op, const Plan& plan);

/// How much of a slot the plan touches. A call gets the same plan from every slot that is at least
/// as large as its reach in the largest, which is what lets slots grow under traffic.
std::int64_t extent_bytes(const Plan& plan);

/// For Signature::make(): differs between plans of one call that lay out the slot differently.
std::uint32_t grid_code(const Plan& plan);

}  // namespace commd::gpu
