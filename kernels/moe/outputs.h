// The small outputs of a dispatch, as both backends write them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/moe/plan.h"

namespace commd {

/// Stands in for weights that were not dispatched, so that a combine which asks for them gives NaN.
COMMD_HOST_DEVICE inline float weight_of(const MoeOp& op, int choice) {
  const float* weights = op.as<float>(MoeOp::kWeights);
  return weights == nullptr ? float_of(quant::kNan) : weights[choice];
}

/// What a row is multiplied by on its way to `expert`.
COMMD_HOST_DEVICE inline float multiplier_of(const MoeOp& op, int expert) {
  if (!quant::is_by_expert(op.quantisation)) return 1;
  return quant::expert_multiplier(op.quantisation, op.as<float>(MoeOp::kFactors)[expert]);
}

/// Adds to word `index` of the rank's part of ExpertLoads.
COMMD_HOST_DEVICE inline void add_load(const MoeOp& op, const MoePlan& plan, const Group& group,
                                       int index, int count) {
  // A balanced dispatch's tokens have been counted by its plan.
  const bool counts = op.counts_loads && op.kind != OpKind::kCountRows && !op.balanced;
  if (counts && group.loads != nullptr && count > 0)
    fetch_add(group.loads[ExpertLoads::start(group.rank, plan.first_expert) + index], count);
}

COMMD_HOST_DEVICE inline void note_dropped_choice(const MoeOp& op, const MoePlan& plan,
                                                  const Group& group) {
  add_load(op, plan, group, 0, 1);
}

/// `expert`, or kNone if its rank is no member.
COMMD_HOST_DEVICE inline int if_present(const MoeOp& op, const MoePlan& plan, const Group& group,
                                        RankSet members, int expert) {
  if (members == first_ranks(op.world_size) || expert < 0 ||
      includes(members, plan.ranges.owner(expert)))
    return expert;
  note_dropped_choice(op, plan, group);
  return ExpertIds::kNone;
}

COMMD_HOST_DEVICE inline void note_tokens(const MoeOp& op, const MoePlan& plan, const Group& group,
                                          int local, int tokens) {
  if (op.sizing != Sizing::kCounting) add_load(op, plan, group, 1 + local, tokens);
}

/// Follows the poisoning of a spoiled operation's outputs.
COMMD_HOST_DEVICE inline void mark_handle_spoiled(const MoeOp& op) {
  if (op.at[MoeOp::kHandle] != nullptr)
    op.as<HandleHead>(MoeOp::kHandle)->members = HandleHead::kSpoiled;
}

COMMD_HOST_DEVICE inline void store_id(const MoeOp& op, std::int64_t index, int id) {
  if (op.at[MoeOp::kOutIds] == nullptr) return;
  if (op.wide_ids) {
    op.as<std::int64_t>(MoeOp::kOutIds)[index] = id;
  } else {
    op.as<std::int32_t>(MoeOp::kOutIds)[index] = id;
  }
}

template <class T>
COMMD_HOST_DEVICE void store_if_wanted(const MoeOp& op, int operand, std::int64_t index, T value) {
  if (op.at[operand] != nullptr) op.as<T>(operand)[index] = value;
}

/// For choice `k` of the token in `row`, where a token has one row. `local` is its expert's place
/// on this rank, or -1.
COMMD_HOST_DEVICE inline void store_choice(const MoeOp& op, int row, int k, Choice choice,
                                           int local) {
  const std::int64_t index = std::int64_t{row} * op.top_k + k;
  const bool global = op.layout == Layout::kRankMajor;
  store_id(op, index, global ? choice.expert : local);
  store_if_wanted(op, MoeOp::kOutWeights, index, global || local >= 0 ? choice.weight : 0.0F);
}

/// Marks rows from `begin` to `end` as unused. `threads` do it together, and this is number
/// `thread`.
COMMD_HOST_DEVICE inline void mark_unused(const MoeOp& op, std::int64_t begin, std::int64_t end,
                                          int thread, int threads) {
  if (op.at[MoeOp::kSources] != nullptr) {
    COMMD_NO_UNROLL
    for (std::int64_t row = begin + thread; row < end; row += threads)
      op.as<std::int32_t>(MoeOp::kSources)[row] = -1;
  }
  if (op.at[MoeOp::kOutIds] == nullptr && op.at[MoeOp::kOutWeights] == nullptr) return;
  const int width = op.is_expanded() ? 1 : op.top_k;
  COMMD_NO_UNROLL
  for (std::int64_t index = begin * width + thread; index < end * width; index += threads) {
    store_id(op, index, ExpertIds::kNone);
    store_if_wanted(op, MoeOp::kOutWeights, index, 0.0F);
  }
}

/// Which word is the first of a row's column-major scales. The next is `run_rows` further.
COMMD_HOST_DEVICE inline std::int64_t first_scale_word(const MoePlan& plan, int row, int run_rows) {
  const int in_run = row % run_rows;
  return std::int64_t{row - in_run} * (plan.output_bytes[1] / 4) + in_run;
}

/// That word of this rank's output.
COMMD_HOST_DEVICE inline std::uint32_t* scale_column(const MoeOp& op, const MoePlan& plan,
                                                     int row) {
  return op.as<std::uint32_t>(MoeOp::kOutput + 1) + first_scale_word(plan, row, plan.run_rows);
}

}  // namespace commd
