// What a dispatch writes besides its rows, whatever carries those: counts, ids, weights and the
// handle.
#pragma once

#include "kernels/moe/block.cuh"
#include "kernels/moe/outputs.h"

namespace commd::gpu {

/// For a warp. Calls `visit(local, rows, padded, offset)` in a lane for each of a rank's `experts`,
/// and in the others with no rows. `rows_of(local)` counts an expert's. Returns the rows of all,
/// with padding.
template <class RowsOf, class Visit>
__device__ __forceinline__ std::int64_t for_each_run(const RowLayout& layout, int experts,
                                                     RowsOf rows_of, Visit visit) {
  std::int64_t start = 0;
#pragma unroll 1
  for (int first = 0; first < experts; first += kWarpSize) {
    const int local = first + lane();
    const int rows = local < experts ? rows_of(local) : 0;
    int padded = rows;
    if (layout.alignment != 1) padded = round_up(rows, layout.alignment);
    const int end = sum_up_to_lane(padded);
    visit(local, rows, padded,
          layout.layout == Layout::kBatched ? local * layout.run_rows
                                            : static_cast<int>(start) + end - padded);
    start += __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
  return start;
}

/// Fails the call if its outputs are too small.
__device__ inline void report_total(const MoeOp& op, MoeCollective& collective, std::int64_t rows) {
  op.as<HandleHead>(MoeOp::kHandle)->rows = static_cast<int>(rows);
  if (op.lacks_room_for(rows))
    collective.refuse(FaultKind::kTooManyRows, only(op.rank), rows, op.rows);
}

// Each of these two is for one warp of the rank. They write what `counts` gives to the handle.

template <class Counts>
__device__ __forceinline__ void report_ranks(const MoeArgs& args, MoeCollective& collective,
                                             const Counts& counts) {
  const MoeOp& op = args.op;
  HandleHead& head = *op.as<HandleHead>(MoeOp::kHandle);
  int rank_rows = 0;
  if (lane() < op.world_size) {
    head.rank_rows[lane()] = rank_rows = counts.rank_rows(lane());
    head.rank_tokens[lane()] = counts.rank_tokens(lane());
  }
  const int rows = static_cast<int>(__reduce_add_sync(kAllLanes, rank_rows));
  if (lane() != 0) return;
  head.stamp = counts.stamp();
  head.members = MoeCollective::members();
  head.seal = args.plan.seal;
  if (!op.is_expanded()) report_total(op, collective, rows);
}

template <class Counts>
__device__ __forceinline__ void report_experts(const MoeArgs& args, MoeCollective& collective,
                                               const Counts& counts) {
  const MoeOp& op = args.op;
  const MoePlan& plan = args.plan;
  auto* handle = op.as<std::int32_t>(MoeOp::kHandle);
  const std::int64_t rows = for_each_run(
      op.row_layout(), plan.local_experts, [&](int local) { return counts.expert_rows(local); },
      [&](int local, int used, int /*padded*/, int offset) {
        if (local >= plan.local_experts) return;
        handle[plan.handle.expert_offsets + local] = offset;
        handle[plan.handle.expert_rows + local] = used;
        note_tokens(op, plan, args.collective.group, local, used);
      });
  if (lane() != 0) return;
  handle[plan.handle.expert_offsets + plan.local_experts] =
      op.layout == Layout::kBatched ? plan.local_experts * plan.run_rows : static_cast<int>(rows);
  if (op.is_expanded()) report_total(op, collective, rows);
}

/// For `warps` warps of the rank, of which this is number `helper`. Each run of rows ends in some
/// that are not in use.
template <class Counts>
__device__ __forceinline__ void mark_unused_rows(const MoeArgs& args, const Counts& counts,
                                                 int helper, int warps) {
  const MoeOp& op = args.op;
  const MoePlan& plan = args.plan;
  const bool by_source = op.layout == Layout::kRankMajor;
  // The rows after the last expert's are one more run, with none in use.
  const int runs = op.is_expanded() ? plan.local_experts + (op.has_fixed_runs() ? 0 : 1)
                   : by_source      ? op.world_size
                                    : 1;
  std::int64_t start = 0;
#pragma unroll 1
  for (int first = 0; first < runs; first += kWarpSize) {
    const int run = first + lane();
    int used = 0;
    if (op.is_expanded() && run < plan.local_experts) used = counts.expert_rows(run);
    if (!op.is_expanded() && run < op.world_size) used = counts.rank_rows(run);
    if (op.layout == Layout::kFlat) used = static_cast<int>(__reduce_add_sync(kAllLanes, used));
    std::int64_t begin = std::int64_t{run} * plan.run_rows;
    std::int64_t end = begin + plan.run_rows;
    if (op.layout == Layout::kGrouped) {
      const int padded = round_up(used, op.alignment);
      const int sum = sum_up_to_lane(padded);
      begin = start + sum - padded;
      end = run == plan.local_experts ? op.rows : start + sum;
      start += __shfl_sync(kAllLanes, sum, kWarpSize - 1);
    }
    const auto from = static_cast<int>(lesser<std::int64_t>(begin + used, op.rows));
    const auto to = static_cast<int>(run < runs ? lesser<std::int64_t>(end, op.rows) : 0);
    // All warps share a long run, and one has a short one to itself.
    const bool is_long = to - from > 2 * kWarpSize;
    const bool is_own = to > from && (lane() & (only(last_of(warps)) - 1)) == helper;
#pragma unroll 1
    for (unsigned rest = __ballot_sync(kAllLanes, is_long || is_own); rest != 0; rest &= rest - 1) {
      const int i = last_of(rest & -rest);
      const bool shares = __shfl_sync(kAllLanes, is_long, i);
      mark_unused(op, __shfl_sync(kAllLanes, from, i), __shfl_sync(kAllLanes, to, i),
                  (shares ? helper * kWarpSize : 0) + lane(), (shares ? warps : 1) * kWarpSize);
    }
  }
}

/// One lane's view of the received tokens that a warp holds, with a lane for each choice.
class ReceivedChoice {
 public:
  /// All lanes ask together. `choice` counts only if the lane `has_choice`.
  __device__ ReceivedChoice(const MoeOp& op, const MoePlan& plan, bool has_choice, Choice choice)
      : op_(op),
        plan_(plan),
        has_choice_(has_choice),
        choice_(choice),
        k(plan.top_k.remainder(lane())),
        token_lanes(kAllLanes >> (kWarpSize - op.top_k) << (lane() - k)),
        local(has_choice ? plan.local_of(choice.expert) : -1),
        column(local < 0          ? -1
               : op.is_expanded() ? 1 + local
                                  : 0),
        same_column(__match_any_sync(kAllLanes, column)),
        leads(local >= 0 && place_among(same_column & token_lanes) == 0),
        all_leaders(__ballot_sync(kAllLanes, leads)) {}

  /// All lanes ask together. `entry` is the token's, as in HandleLayout. `row` is -1 unless the
  /// choice's expert is here.
  __device__ __forceinline__ void record(int entry, int row) const {
    auto* handle = op_.as<std::int32_t>(MoeOp::kHandle);
    const unsigned leaders = all_leaders & token_lanes;
    const int first_row =
        __shfl_sync(kAllLanes, row, leaders == 0 ? lane() : __ffs(static_cast<int>(leaders)) - 1);
    if (has_choice_) {
      if (k == 0) handle[plan_.handle.token_rows + entry] = first_row;
      const int index = entry * op_.top_k + k;
      handle[plan_.handle.choice_rows + index] = row | (leads ? 0 : HandleLayout::kRepeat);
      handle[plan_.handle.choice_weights + index] = __float_as_int(choice_.weight);
      if (!op_.is_expanded() && first_row >= 0) store_choice(op_, first_row, k, choice_, local);
    }
    const float weight = op_.is_expanded() ? with_repeats() : 0;
    if (!leads) return;
    store_if_wanted(op_, MoeOp::kSources, row, entry);
    if (op_.is_expanded()) store_if_wanted(op_, MoeOp::kOutWeights, row, weight);
  }

 private:
  /// In a lane that leads, the weights of all that share its row, added in order.
  [[nodiscard]] __device__ float with_repeats() const {
    const unsigned sharers = leads ? same_column & token_lanes : 0;
    float total = choice_.weight;
#pragma unroll 1
    for (unsigned rest = sharers & (sharers - 1); __any_sync(kAllLanes, rest != 0);
         rest &= rest - 1) {
      const float other = __shfl_sync(kAllLanes, choice_.weight, __ffs(static_cast<int>(rest)) - 1);
      if (rest != 0) total += other;
    }
    return total;
  }

  const MoeOp& op_;
  const MoePlan& plan_;
  bool has_choice_;
  Choice choice_;

 public:
  const int k;                 ///< Which of its token's choices this is.
  const unsigned token_lanes;  ///< All of those.
  const int local;             ///< Its expert's place on this rank, or -1.
  const int column;            ///< Rows are counted by expert from 1, or else all in column 0.
  const unsigned same_column;
  const bool leads;  ///< It is the token's first choice in that column, and so has a row.
  const unsigned all_leaders;
};

}  // namespace commd::gpu
