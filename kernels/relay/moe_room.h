// A lane's memory for relayed MoE calls. It has a box for each island in each direction. In a
// dispatch, a box holds a Choice for each of the sender's ids, and then the records of the tokens
// that the island needs. In a combine it holds given weights, and then the island's parts.
#pragma once

#include "kernels/core/wait_checks.h"
#include "kernels/moe/outputs.h"
#include "kernels/moe/sources.h"
#include "kernels/relay/thread_group.h"

namespace commd::relay {

/// Islands are runs of ranks whose GPUs reach each other. A rank's lane is its place in its island.
struct Topology {
  int islands = 1;
  int lanes = 1;

  [[nodiscard]] COMMD_HOST_DEVICE int world_size() const { return islands * lanes; }
  [[nodiscard]] COMMD_HOST_DEVICE int island_of(int rank) const { return rank / lanes; }
  [[nodiscard]] COMMD_HOST_DEVICE int lane_of(int rank) const { return rank % lanes; }
};

/// What a lane's jobs tell the CPU.
struct Tally {
  std::uint32_t stamp;                   ///< Of the given handle, or 0 if that is stale.
  std::int32_t own_tokens[kMaxIslands];  ///< The rank's tokens that each island has experts for.
  std::int32_t parts[kMaxIslands];       ///< In a combine: the rows that the lane sends to each.
};

struct Scratch {
  std::uint64_t failed;  ///< Never cleared, since a reset brings new memory.
  std::uint32_t largest;
  std::int32_t rows;
  std::int32_t expert_starts[kMaxExperts + 1];
  /// [source][column]: its tokens for the rank, for each expert and for the island. The first two
  /// then become first rows.
  std::int32_t counts[kMaxExperts + 3 * kMaxWorld];
  std::int32_t rank_rows[kMaxWorld];
  std::int32_t expert_rows[kMaxExperts];
};

/// Offsets in a lane's memory, which are the same on every lane.
struct MoeRoom {
  Topology topology;
  std::int64_t max_tokens;
  std::int64_t choices;  ///< Of one rank.
  std::int64_t box_bytes;
  std::int64_t boxes;
  std::int64_t own_islands;    ///< [token]: a bit for each island that needs it.
  std::int64_t own_places;     ///< [island][token]: its place in that box, or -1.
  std::int64_t part_places;    ///< [island][token]: likewise, of the parts that go there.
  std::int64_t all_choices;    ///< [source][token][k]: a Choice; or [island][token][k]: a Term.
  std::int64_t choice_places;  ///< [source][token][k]: its place among the source's, by expert.
  std::int64_t token_places;   ///< [source][token][2]: the same by rank, and by island.
  std::int64_t bytes;

  static MoeRoom of(Topology topology, std::int64_t max_tokens, std::int64_t row_bytes, int top_k);

  static COMMD_HOST_DEVICE std::int64_t table_bytes(std::int64_t tokens, int top_k) {
    return round_up<std::int64_t>(tokens * top_k * std::int64_t{sizeof(Choice)}, kPacketBytes);
  }
  /// An island's own box serves for both directions.
  [[nodiscard]] COMMD_HOST_DEVICE std::int64_t outbox(int to) const {
    return boxes + to * box_bytes;
  }
  [[nodiscard]] COMMD_HOST_DEVICE std::int64_t inbox(int from, int own) const {
    return outbox(from == own ? own : topology.islands + from - (from > own ? 1 : 0));
  }
  /// Where a combine's rows start in a box.
  [[nodiscard]] COMMD_HOST_DEVICE std::int64_t parts_offset() const {
    return table_bytes(choices, 1);
  }

  /// Throws kInvalidArgument unless the valid `op` can be relayed through this room.
  void require_fit(const MoeOp& op) const;
};

/// What every MoE job has.
struct MoeCall {
  MoeOp op;
  MoePlan plan;
  MoeRoom room;
  std::byte* memories[kMaxRanks];  ///< Of the island's lanes.
  StatusPage* status;
  Tally* tally;
  Waiter waiter;  ///< With the rank's number on its node.

  [[nodiscard]] COMMD_HOST_DEVICE int islands() const { return room.topology.islands; }
  [[nodiscard]] COMMD_HOST_DEVICE int island() const { return room.topology.island_of(op.rank); }
  [[nodiscard]] COMMD_HOST_DEVICE int island_of(int expert) const {
    return room.topology.island_of(plan.ranges.owner(expert));
  }
  template <class T>
  [[nodiscard]] COMMD_HOST_DEVICE T* at(std::int64_t offset) const {
    return reinterpret_cast<T*>(memories[room.topology.lane_of(op.rank)] + offset);
  }
  [[nodiscard]] COMMD_HOST_DEVICE Scratch& scratch() const { return *at<Scratch>(0); }
  [[nodiscard]] COMMD_HOST_DEVICE std::int32_t& own_place(int to, std::int64_t token) const {
    return at<std::int32_t>(room.own_places)[to * room.max_tokens + token];
  }

  COMMD_HOST_DEVICE void refuse(FaultKind kind, std::int64_t first = 0,
                                std::int64_t second = 0) const {
    if (fetch_or(scratch().failed, 1) != 0) return;
    status->report(Reporter::kernel(waiter.rank),
                   waiter.fault(kind, only(waiter.rank), first, second));
  }
};

/// Numbers the rank's tokens that each island needs, once `own_islands` has been written.
struct NumberOwnTokens : MoeCall {
  [[nodiscard]] std::int64_t items() const { return islands(); }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t item) const {
    const auto to = static_cast<int>(item);
    const int count = threads.number(
        op.tokens,
        [&](int token) { return (at<std::uint64_t>(room.own_islands)[token] >> to & 1) != 0; },
        [&](int token, int place) { own_place(to, token) = place; });
    if (threads.lane() != 0) return;
    tally->own_tokens[to] = count;
    if (to != 0) return;
    scratch().largest = 0;
    tally->stamp = GivenHandle::read(op, plan).stamp;
  }
};

}  // namespace commd::relay
