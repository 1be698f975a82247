#include "kernels/moe/op.h"

#include <algorithm>

#include "kernels/moe/operands.h"

namespace commd {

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

HandleLayout MoeOp::handle_layout() const {
  return {handle_experts(), world_size, only_counts() ? 0 : max_tokens, top_k};
}

std::uint32_t MoeOp::seal() const {
  constexpr std::uint32_t kPrime = 16777619;
  std::uint32_t seal = only_counts() ? 1 : 2;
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
                         lends_experts(kind) ? slots : hidden, grid);
}

std::int64_t MoeOp::bytes(int operand) const { return describe_operand(*this, operand).bytes; }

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

}  // namespace commd
