#include "kernels/moe/operands.h"

#include <algorithm>
#include <array>

#include "kernels/base/fail.h"
#include "kernels/core/group.h"
#include "kernels/core/names.h"

namespace commd {
namespace {

constexpr bool kOptional = false;

/// Of int32 or float32 values.
MoeOperand words(const char* name, std::int64_t count, bool is_required = true) {
  return {name, count * 4, 4, is_required};
}

/// Of `top_k` expert ids for each of `rows`.
MoeOperand ids(const MoeOp& op, const char* name, std::int64_t rows, bool is_required) {
  const int id_bytes = op.wide_ids ? 8 : 4;
  return {name, rows * op.top_k * id_bytes, id_bytes, is_required};
}

/// All of kCountRows, and what kBalance and kDispatch share with it.
MoeOperand of_routing(const MoeOp& op, int operand) {
  switch (operand) {
    case MoeOp::kIds:
      return ids(op, "topk_idx", op.tokens, op.at[MoeOp::kOldHandle] == nullptr);
    case MoeOp::kPlacement:
      return words("placement", op.placement_size);
    case MoeOp::kHandle:
      return words("out.handle", op.handle_layout().words);
    default:
      return {};
  }
}

MoeOperand of_plane(const MoeOp& op, int plane, bool is_output) {
  static constexpr std::array<std::array<const char*, kMaxPlanes>, 2> kNames{
      {{"x", "scales", "extras[0]", "extras[1]", "extras[2]", "extras[3]"},
       {"out.x", "out.scales", "out.extras[0]", "out.extras[1]", "out.extras[2]",
        "out.extras[3]"}}};
  const char* name = kNames.at(is_output ? 1 : 0).at(plane);
  if (!is_output) {
    return {name, std::int64_t{op.tokens} * op.input_bytes(plane),
            plane == 0 ? element_bytes(op.dtype) : 1};
  }
  const bool by_columns = plane == 1 && op.column_major_scales;
  return {name, std::int64_t{op.rows} * op.output_bytes(plane), by_columns ? 4 : 1, true,
          by_columns ? 0 : op.output_bytes(plane)};
}

MoeOperand of_dispatch(const MoeOp& op, int operand) {
  if (operand >= MoeOp::kInput && operand < MoeOp::kOutput + kMaxPlanes)
    return of_plane(op, (operand - MoeOp::kInput) % kMaxPlanes, operand >= MoeOp::kOutput);
  const std::int64_t rows = op.rows;
  switch (operand) {
    case MoeOp::kWeights:
      return words("topk_weights", std::int64_t{op.tokens} * op.top_k,
                   op.weighting == Weighting::kGiven);
    case MoeOp::kFactors:
      if (quant::is_by_expert(op.quantisation)) return words("factors", op.experts);
      return words("factors", quant::takes_one_factor(op.quantisation) ? 1 : 0, kOptional);
    case MoeOp::kOldHandle:
      return words("the handle", op.handle_layout().words, kOptional);
    case MoeOp::kOutIds:
      return ids(op, "out.topk_idx", op.is_expanded() ? 0 : rows, kOptional);
    case MoeOp::kOutWeights:
      return words("out.topk_weights", op.is_expanded() ? rows : rows * op.top_k, kOptional);
    case MoeOp::kSources:
      return words("out.sources", rows, kOptional);
    default:
      return of_routing(op, operand);
  }
}

MoeOperand of_combine(const MoeOp& op, int operand) {
  const std::int64_t weighted = op.weighting == Weighting::kGiven ? op.tokens : 0;
  const int row_bytes = op.input_bytes(0);
  const std::int64_t alignment = element_bytes(op.dtype);
  switch (operand) {
    case MoeOp::kIds:
      return ids(op, "topk_idx", weighted, kOptional);
    case MoeOp::kWeights:
      return words("topk_weights", weighted * op.top_k);
    case MoeOp::kOldHandle:
      return words("the handle", op.handle_layout().words);
    case MoeOp::kInput:
      return {"x", std::int64_t{op.rows} * row_bytes, alignment, true, row_bytes};
    case MoeOp::kInput + 1:
    case MoeOp::kInput + 2:
      return {"bias", std::int64_t{op.tokens} * row_bytes, alignment, kOptional};
    case MoeOp::kOutput:
      return {"out", std::int64_t{op.tokens} * row_bytes, alignment};
    default:
      return {};
  }
}

MoeOperand of_balance(const MoeOp& op, int operand) {
  if (operand == MoeOp::kSlotExperts) return words("slot_experts", op.slots);
  if (operand == MoeOp::kGroups) return words("groups", std::int64_t{2} * (op.experts + op.slots));
  return of_routing(op, operand);
}

MoeOperand of_prefetch(const MoeOp& op, int operand) {
  if (operand == MoeOp::kIds) return words("slot_experts", op.slots);
  if (operand == MoeOp::kInput)
    return {"weights", op.ranges().most() * op.expert_bytes(), kPacketBytes};
  if (operand == MoeOp::kOutput) return {"slots", op.slots * op.expert_bytes(), kPacketBytes};
  return {};
}

void validate_format(const MoeOp& op) {
  if (op.kind == OpKind::kCombine && !is_float(op.dtype))
    fail_invalid("x must be bfloat16, float16 or float32 for combine to sum it");
  if (op.kind != OpKind::kDispatch &&
      (op.quantisation != Quantisation::kNone || op.column_major_scales ||
       std::ranges::any_of(op.side_bytes, std::identity()))) {
    fail_invalid("only a dispatch has scales or extras");
  }
  if (op.quantisation != Quantisation::kNone) {
    if (!is_half(op.dtype) || op.side_bytes[0] != 0) {
      fail_invalid(
          "{} takes bfloat16 or float16 with no scales, but x is {}{}; what is quantised already "
          "needs no quantise",
          name_of(op.quantisation), name_of(op.dtype), op.side_bytes[0] != 0 ? " with scales" : "");
    }
    if (quant::is_by_expert(op.quantisation) && !op.is_expanded())
      fail_invalid("{} needs the batched or grouped layout", name_of(op.quantisation));
    if (quant::is_by_expert(op.quantisation) && op.balanced)
      fail_invalid("{} is not for a balanced dispatch", name_of(op.quantisation));
  }
  if (op.column_major_scales && (op.wire_bytes(1) == 0 || op.wire_bytes(1) % 4 != 0)) {
    fail_invalid("column-major scales must be 32-bit words, but a row has {} bytes of scales",
                 op.wire_bytes(1));
  }
}

void validate_balance(const MoeOp& op) {
  if (op.layout != Layout::kGrouped) fail_invalid("a balanced dispatch has the grouped layout");
  if (op.handle_experts() <= kMaxExperts) return;
  fail_invalid(
      "{} experts and {} slots on {} ranks are too many to balance: twice the experts and all "
      "ranks' slots come to {}, and the limit is {}",
      op.experts, op.slots, op.world_size, op.handle_experts(), kMaxExperts);
}

}  // namespace

MoeOperand describe_operand(const MoeOp& op, int operand) {
  switch (op.kind) {
    case OpKind::kDispatch:
      return of_dispatch(op, operand);
    case OpKind::kCombine:
      return of_combine(op, operand);
    case OpKind::kBalance:
      return of_balance(op, operand);
    case OpKind::kPrefetch:
      return of_prefetch(op, operand);
    default:
      return of_routing(op, operand);
  }
}

void validate_sizes(const MoeOp& op) {
  if (!is_moe(op.kind) || !is_known(op.kind) || op.kind == OpKind::kMoeBarrier ||
      op.kind == OpKind::kCountTokens || !is_known(op.dtype) || !is_known(op.layout) ||
      !is_known(op.quantisation) ||
      op.weighting > (op.kind == OpKind::kCombine ? Weighting::kDispatched : Weighting::kGiven)) {
    fail_invalid("the operation, dtype, layout, quantisation or weighting is unknown");
  }
  require_range("the number of experts", op.experts, 1, kMaxExperts);
  require_range("top_k", op.top_k, 1, kMaxTopK);
  require_range("max_tokens", op.max_tokens, 1,
                std::min<std::int64_t>(kMaxMoeTokens, kMaxChoices / op.top_k));
  if (std::int64_t{op.world_size} * op.max_tokens * op.top_k > kMaxWorldChoices) {
    fail_invalid("{} ranks x {} tokens x top {} is more than {}", op.world_size, op.max_tokens,
                 op.top_k, kMaxWorldChoices);
  }
  if (op.tokens < 0 || op.tokens > op.max_tokens)
    fail_invalid("{} tokens are too many for the call's max_tokens of {}", op.tokens,
                 op.max_tokens);
  if (op.moves_tokens()) require_range("hidden size", op.hidden, 1, kMaxHidden);
  require_range("the number of rows", op.rows, 0, HandleLayout::kRepeat - 1);
  require_range("alignment", op.alignment, 1, kMaxAlignment);
  require_range("the length of placement", op.placement_size, 0, kMaxExperts);
  require_range("the number of slots", op.slots, 0, kMaxExpertSlots);
  if (op.kind == OpKind::kBalance) validate_balance(op);
  if (op.kind == OpKind::kPrefetch && (op.wide_ids || op.weighting != Weighting::kNone))
    fail_invalid("a prefetch takes int32 ids, and no weighting");
  require_range("sm_budget", op.sm_budget, 0, kMaxSmBudget);
  for (const int bytes : op.side_bytes)
    require_range("the bytes in a row of scales or extras", bytes, 0, kMaxPlaneBytes);
  if (op.has_fixed_runs() && !op.only_counts() && op.rows != worst_case_rows(op)) {
    fail_invalid("the {} layout has {} rows with max_tokens {}, not {}", name_of(op.layout),
                 worst_case_rows(op), op.max_tokens, op.rows);
  }
  validate_format(op);
}

void validate(const MoeOp& op) {
  validate_sizes(op);
  std::array<std::uintptr_t, MoeOp::kOperands> begins{};
  std::array<std::uintptr_t, MoeOp::kOperands> ends{};
  for (int index = 0; index < MoeOp::kOperands; ++index) {
    const MoeOperand operand = describe_operand(op, index);
    const auto begin = reinterpret_cast<std::uintptr_t>(op.at[index]);
    if (begin == 0 && operand.bytes > 0 && operand.is_required)
      fail_invalid("{} is missing", operand.name);
    if (begin == 0) continue;
    if (operand.bytes == 0) fail_invalid("this call has no use for {}", operand.name);
    if (begin % operand.alignment != 0)
      fail_invalid("{} at {:#x} is not aligned to {} bytes", operand.name, begin,
                   operand.alignment);
    begins.at(index) = begin;
    ends.at(index) = begin + operand.bytes;
    for (int other = 0; index >= MoeOp::kOutput && other < index; ++other) {
      if (begins.at(other) < ends.at(index) && begin < ends.at(other))
        fail_invalid("{} overlaps {}", operand.name, describe_operand(op, other).name);
    }
  }
}

}  // namespace commd
