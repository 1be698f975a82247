#include "kernels/moe/op.h"

#include <algorithm>
#include <array>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "kernels/core/group.h"

namespace commd {
namespace {

std::string_view name_of_operand(const MoeOp& op, int operand) {
  constexpr std::array kNames{"topk_idx",         "topk_weights",  "placement",
                              "factors",          "handle",        "x",
                              "scales",           "extras[0]",     "extras[1]",
                              "extras[2]",        "extras[3]",     "out.x",
                              "out.scales",       "out.extras[0]", "out.extras[1]",
                              "out.extras[2]",    "out.extras[3]", "out.topk_idx",
                              "out.topk_weights", "out.sources",   "out.handle"};
  static_assert(kNames.size() == MoeOp::kOperands);
  if (op.kind == OpKind::kCombine && operand > MoeOp::kInput)
    return operand == MoeOp::kOutput ? "out" : "bias";
  if (op.kind == OpKind::kPrefetch)
    return operand == MoeOp::kIds ? "slot_experts" : operand == MoeOp::kInput ? "weights" : "slots";
  if (op.kind == OpKind::kBalance && (operand == MoeOp::kSlotExperts || operand == MoeOp::kGroups))
    return operand == MoeOp::kGroups ? "groups" : "slot_experts";
  return kNames.at(operand);
}

bool is_required(const MoeOp& op, int operand) {
  switch (operand) {
    case MoeOp::kIds:
      return op.at[MoeOp::kOldHandle] == nullptr;
    case MoeOp::kWeights:
      return op.weighting == Weighting::kGiven;
    case MoeOp::kOldHandle:
      return op.kind == OpKind::kCombine;
    case MoeOp::kFactors:
      return quant::is_by_expert(op.quantisation);
    case MoeOp::kOutIds:
    case MoeOp::kOutWeights:
    case MoeOp::kSources:
      return false;
    default:
      return op.kind != OpKind::kCombine || operand == MoeOp::kInput || operand == MoeOp::kOutput;
  }
}

std::int64_t alignment_of(const MoeOp& op, int operand) {
  if (operand == MoeOp::kIds || operand == MoeOp::kOutIds) return op.wide_ids ? 8 : 4;
  if (operand < MoeOp::kInput || operand > MoeOp::kOutIds || op.kind == OpKind::kBalance) return 4;
  if (op.kind == OpKind::kPrefetch) return kPacketBytes;
  if (op.kind == OpKind::kCombine || operand == MoeOp::kInput) return element_bytes(op.dtype);
  return operand == MoeOp::kOutput + 1 && op.column_major_scales ? 4 : 1;
}

void validate_format(const MoeOp& op) {
  if (op.kind == OpKind::kCombine && op.dtype > DType::kFloat32)
    fail_invalid("x must be bfloat16, float16 or float32 for combine to sum it");
  if (op.kind != OpKind::kDispatch &&
      (op.quantisation != Quantisation::kNone || op.column_major_scales ||
       std::ranges::any_of(op.side_bytes, std::identity()))) {
    fail_invalid("only a dispatch has scales or extras");
  }
  if (op.quantisation != Quantisation::kNone) {
    if (op.dtype > DType::kFloat16 || op.side_bytes[0] != 0) {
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

int MoeOp::input_bytes(int plane) const {
  if (!moves_tokens()) return 0;
  return plane == 0 ? hidden * static_cast<int>(element_bytes(dtype)) : side_bytes[plane - 1];
}

int MoeOp::wire_bytes(int plane) const {
  if (plane > 1 || !quant::has_scales(quantisation)) return input_bytes(plane);
  return plane == 0 ? quant::code_bytes(quantisation, hidden)
                    : quant::scale_bytes(quantisation, hidden);
}

int MoeOp::output_bytes(int plane) const {
  return plane == 0 && quant::is_by_expert(quantisation) ? hidden : wire_bytes(plane);
}

int MoeOp::run_rows() const {
  if (layout == Layout::kBatched) return world_size * max_tokens;
  return layout == Layout::kRankMajor ? max_tokens : rows;
}

HandleLayout MoeOp::handle_layout() const {
  return {handle_experts(), world_size, kind == OpKind::kCountRows ? 0 : max_tokens, top_k};
}

std::uint32_t MoeOp::seal() const {
  constexpr std::uint32_t kPrime = 16777619;
  std::uint32_t seal = kind == OpKind::kCountRows ? 1 : 2;
  for (const int size :
       {rank, world_size, handle_experts(), top_k, tokens, max_tokens, static_cast<int>(layout)})
    seal = (seal ^ size) * kPrime;
  return seal;
}

ExpertIds MoeOp::expert_ids() const {
  if (at[kOldHandle] != nullptr) {
    const std::int32_t* ids = as<std::int32_t>(kOldHandle) + handle_layout().own_ids;
    return {reinterpret_cast<const std::byte*>(ids), false, nullptr, 0, experts};
  }
  return {at[kIds], wide_ids, as<std::int32_t>(kPlacement), placement_size, experts};
}

Signature MoeOp::signature(std::uint32_t grid) const {
  const Layout compared = own_layout && layout == Layout::kGrouped ? Layout::kFlat : layout;
  return Signature::make(kind, dtype, Routing{experts, top_k, compared, quantisation, weighting},
                         kind >= OpKind::kBalance ? slots : hidden, grid);
}

std::int64_t MoeOp::bytes(int operand) const {
  const std::int64_t sent = tokens;
  const std::int64_t received = rows;
  const std::int64_t handle_bytes = std::int64_t{handle_layout().words} * 4;
  const int id_bytes = wide_ids ? 8 : 4;
  if (kind == OpKind::kCombine) {
    if (operand == kWeights) return weighting == Weighting::kGiven ? sent * top_k * 4 : 0;
    if (operand == kIds) return weighting == Weighting::kGiven ? sent * top_k * id_bytes : 0;
    if (operand == kOldHandle) return handle_bytes;
    if (operand == kInput) return received * input_bytes(0);
    const bool is_bias = operand == kInput + 1 || operand == kInput + 2;
    return is_bias || operand == kOutput ? sent * input_bytes(0) : 0;
  }
  if (kind == OpKind::kPrefetch) {
    if (operand == kIds) return std::int64_t{slots} * 4;
    return (operand == kInput ? ranges().most() : operand == kOutput ? slots : 0) * expert_bytes();
  }
  if (operand == kIds) return sent * top_k * id_bytes;
  if (operand == kPlacement) return std::int64_t{placement_size} * 4;
  if (operand == kHandle) return handle_bytes;
  if (kind == OpKind::kBalance && operand == kSlotExperts) return std::int64_t{slots} * 4;
  if (kind == OpKind::kBalance && operand == kGroups) return std::int64_t{experts + slots} * 8;
  if (!moves_tokens()) return 0;
  switch (operand) {
    case kWeights:
      return sent * top_k * 4;
    case kFactors:
      if (quant::is_by_expert(quantisation)) return std::int64_t{experts} * 4;
      return quantisation >= Quantisation::kFp8Token && quantisation != Quantisation::kMxFp8 ? 4
                                                                                             : 0;
    case kOldHandle:
      return handle_bytes;
    case kOutIds:
      return is_expanded() ? 0 : received * top_k * id_bytes;
    case kOutWeights:
      return received * (is_expanded() ? 1 : top_k) * 4;
    case kSources:
      return received * 4;
    default:
      return operand < kOutput ? sent * input_bytes(operand - kInput)
                               : received * output_bytes(operand - kOutput);
  }
}

std::int64_t MoeOp::poisoned_bytes(int operand) const {
  if (at[operand] == nullptr) return 0;
  return operand == kHandle ? handle_layout().own_ids * 4 : bytes(operand);
}

std::int64_t worst_case_rows(const MoeOp& op) {
  const std::int64_t tokens = std::int64_t{op.world_size} * op.max_tokens;
  const std::int64_t local = op.ranges().count(op.rank);
  if (op.kind == OpKind::kBalance) {
    return round_up<std::int64_t>(std::int64_t{op.max_tokens} * std::min(op.top_k, op.experts) +
                                      std::int64_t{op.alignment - 1} * op.groups().first_slot(),
                                  op.alignment);
  }
  if (op.layout != Layout::kGrouped) return op.layout == Layout::kBatched ? local * tokens : tokens;
  return round_up<std::int64_t>(
      tokens * std::min<std::int64_t>(op.top_k, local) + (op.alignment - 1) * local, op.alignment);
}

void validate_sizes(const MoeOp& op) {
  if (op.kind < OpKind::kDispatch || op.kind > OpKind::kPrefetch || op.dtype > DType::kByte ||
      op.layout > Layout::kRankMajor || op.quantisation > Quantisation::kInt8ByExpert ||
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
  if (op.has_fixed_runs() && op.kind != OpKind::kCountRows && op.rows != worst_case_rows(op)) {
    fail_invalid("the {} layout has {} rows with max_tokens {}, not {}", name_of(op.layout),
                 worst_case_rows(op), op.max_tokens, op.rows);
  }
  validate_format(op);
}

void validate(const MoeOp& op) {
  validate_sizes(op);
  std::array<std::uintptr_t, MoeOp::kOperands> begins{};
  std::array<std::uintptr_t, MoeOp::kOperands> ends{};
  for (int operand = 0; operand < MoeOp::kOperands; ++operand) {
    const std::int64_t bytes = op.bytes(operand);
    const auto begin = reinterpret_cast<std::uintptr_t>(op.at[operand]);
    const auto name = [&] { return name_of_operand(op, operand); };
    if (begin == 0 && bytes > 0 && is_required(op, operand)) fail_invalid("{} is missing", name());
    if (begin == 0) continue;
    if (bytes == 0) fail_invalid("this call has no use for {}", name());
    if (begin % alignment_of(op, operand) != 0)
      fail_invalid("{} at {:#x} is not aligned to {} bytes", name(), begin,
                   alignment_of(op, operand));
    begins.at(operand) = begin;
    ends.at(operand) = begin + bytes;
    for (int other = 0; operand >= MoeOp::kOutput && other < operand; ++other) {
      if (begins.at(other) < begin + bytes && begin < ends.at(other))
        fail_invalid("{} overlaps {}", name(), name_of_operand(op, other));
    }
  }
}

}  // namespace commd
