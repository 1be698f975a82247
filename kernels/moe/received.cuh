// What a dispatch writes besides its rows, whatever carries those: counts, ids, weights and the
// handle.
#pragma once

#include "kernels/moe/block.cuh"
#include "kernels/moe/outputs.h"

namespace commd::gpu {

/// For a warp. Calls `visit(local, rows, padded, offset)` in one lane for each of a rank's `experts`,
/// and for one more. `rows_of(local)` counts an expert's. Returns the rows of all, with padding.
template <class RowsOf, class Visit>
__device__ __forceinline__ std::int64_t for_each_run(const RowLayout& layout, int world_size,
                                                     int experts, RowsOf rows_of, Visit visit) {
  std::int64_t start = 0;
#pragma unroll 1
  for (int first = 0; first <= experts; first += kWarpSize) {
    const int local = first + lane();
    const int rows = local < experts ? rows_of(local) : 0;
    const int padded = layout.alignment == 1 ? rows : round_up(rows, layout.alignment);
    const int end = sum_up_to_lane(padded);
    const std::int64_t offset = layout.layout == Layout::kBatched
                                    ? std::int64_t{local} * layout.run_rows(world_size)
                                    : start + end - padded;
    if (local <= experts) visit(local, rows, padded, static_cast<int>(offset));
    start += __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
  return start;
}

/// For `helpers` warps of every block, of which this is number `helper`. Marks the rows that are
/// not in use, and reports the counts. `counts` gives those, and the new handle's stamp.
template <class Counts>
__device__ __forceinline__ void describe_rows(const MoeArgs& args, MoeCollective& collective,
                                              const Counts& counts, int helper, int helpers) {
  const MoeOp& op = args.op;
  const MoePlan& plan = args.plan;
  auto* handle = op.as<std::int32_t>(MoeOp::kHandle);
  const bool reports = block() == 0 && helper == helpers - 1;
  const int thread = (block() * helpers + helper) * kWarpSize + lane();
  const int threads = plan.blocks.value * helpers * kWarpSize;
  const auto mark = [&](std::int64_t begin, std::int64_t end, int index, int count) {
    if (op.kind == OpKind::kDispatch)
      mark_unused(op, begin, lesser<std::int64_t>(end, op.rows), index, count);
  };

  const int rank_rows = lane() < op.world_size ? counts.rank_rows(lane()) : 0;
  std::int64_t rows = __reduce_add_sync(kAllLanes, rank_rows);
  if (op.is_expanded() || reports) {
    const std::int64_t expert_rows = for_each_run(
        op.row_layout(), op.world_size, plan.local_experts,
        [&](int local) { return counts.expert_rows(local); },
        [&](int local, int used, int padded, int offset) {
          if (reports) handle[plan.handle.expert_offsets + local] = offset;
          if (local == plan.local_experts) return;
          if (reports) handle[plan.handle.expert_rows + local] = used;
          if (reports) note_tokens(op, plan, args.collective.group, local, used);
          const int run_rows = op.has_fixed_runs() ? plan.run_rows : padded;
          if (op.is_expanded())
            mark(std::int64_t{offset} + used, std::int64_t{offset} + run_rows, thread / kWarpSize,
                 threads / kWarpSize);
        });
    if (op.is_expanded()) rows = expert_rows;
  }
  if (op.lacks_room_for(rows))
    collective.refuse(FaultKind::kTooManyRows, only(op.rank), rows, op.rows);
  HandleHead& head = *op.as<HandleHead>(MoeOp::kHandle);
  if (reports && lane() < op.world_size) {
    head.rank_rows[lane()] = rank_rows;
    head.rank_tokens[lane()] = counts.rank_tokens(lane());
  }
  if (reports && lane() == 0) {
    head.stamp = counts.stamp();
    head.members = MoeCollective::members();
    head.seal = plan.seal;
    head.rows = static_cast<int>(rows);
  }
  if (!op.has_fixed_runs()) mark(rows, op.rows, thread, threads);
#pragma unroll 1
  for (int peer = helper; op.layout == Layout::kRankMajor && peer < op.world_size;
       peer += helpers) {
    const int start = peer * op.max_tokens;
    mark(start + __shfl_sync(kAllLanes, rank_rows, peer), start + op.max_tokens,
         block() * kWarpSize + lane(), plan.blocks.value * kWarpSize);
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
