#include "kernels/all_reduce/operands.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "kernels/base/fail.h"
#include "kernels/core/names.h"

namespace commd {
namespace {

void require_finite(const char* name, float value) {
  if (!std::isfinite(value)) fail_invalid("{} {} is not finite", name, value);
}

void require_weight_dtype(const char* name, DType weight_dtype, DType dtype) {
  if (weight_dtype == dtype || weight_dtype == DType::kFloat32) return;
  fail_invalid("{} is {}; it must be float32 or the input's {}", name, name_of(weight_dtype),
               name_of(dtype));
}

void validate_stages(const AllReduceOp& op) {
  const bool sandwich_stages = op.post_norm.applies || op.scaled;
  const bool residual_stages = op.norm.applies || op.experts.form != Experts::kNone;
  if ((sandwich_stages && !op.is_sandwich()) || (residual_stages && !op.has_residual()) ||
      (op.weight_bias != 0 && !op.has_residual()) ||
      (op.kind == OpKind::kAllReduceRmsNorm && !op.norm.applies) ||
      (op.kind == OpKind::kBarrier && op.tokens > 0)) {
    fail_invalid("the stages of the call are not those of {}", name_of(op.kind));
  }
  if (op.quantiser.applies() && !op.norm.applies)
    fail_invalid("there is no last norm whose output could be quantised");
  for (const Norm* norm : {&op.norm, &op.post_norm}) {
    if (!norm->applies) continue;
    require_weight_dtype(norm == &op.norm ? "weight" : "the post norm's weight", norm->weight_dtype,
                         op.dtype);
    if (!std::isfinite(norm->eps) || norm->eps < 0)
      fail_invalid("eps {} is negative or not finite", norm->eps);
  }
  require_finite("weight_bias", op.weight_bias);
  require_finite("the input's scale", op.input_scale);
  require_finite("the residual's scale", op.residual_scale);
}

void validate_experts(const Experts& experts, DType dtype) {
  if (!experts.replace_input()) return;
  require_range("the number of rows for each token", experts.top_k, 0, kMaxExperts);
  const std::int64_t runs = experts.form == Experts::kDense ? std::max(experts.top_k, 1) : 1;
  require_range("the number of expert rows", experts.rows * runs, 0, kMaxTokens);
  require_range("the first token", experts.first_token, 0, kMaxTokens);
  require_weight_dtype("the tensor of expert weights", experts.weight_dtype, dtype);
  require_finite("the routed scale", experts.scale);
}

void validate_split(const AllReduceOp& op) {
  const Split& split = op.split;
  if (op.algorithm == Algorithm::kTwoShot)
    fail_invalid("{} makes one trip, and has no two_shot algorithm", name_of(op.kind));
  require_range("world_size", split.world_size, 1, kMaxRanks);
  require_range("rank", split.rank, 0, split.world_size - 1);
  for (int owner = 0; owner < split.world_size; ++owner)
    require_range("a rank's token count", split.count(owner), 0, kMaxRankTokens);
  if (split.ends[split.world_size - 1] != op.tokens) {
    fail_invalid("the counts add up to {} tokens, but there are {}",
                 split.ends[split.world_size - 1], op.tokens);
  }
}

struct Placed {
  Operand operand;
  std::uintptr_t address;

  [[nodiscard]] bool overlaps(const Placed& other) const {
    return address < other.address + other.operand.bytes() &&
           other.address < address + operand.bytes();
  }
};

/// A token's outputs are written only once all of its inputs have been read.
void require_apart(const Placed& written, const Placed& other, std::int64_t row_bytes) {
  if (!written.overlaps(other)) return;
  const char* name = written.operand.name;
  if (other.operand.is_written()) fail_invalid("{} and {} overlap", name, other.operand.name);
  if (written.operand.first_token == Operand::kNotRows ||
      other.operand.first_token == Operand::kNotRows) {
    fail_invalid("{} overlaps {}", name, other.operand.name);
  }
  if (written.address - written.operand.first_token * row_bytes !=
      other.address - other.operand.first_token * row_bytes) {
    fail_invalid("{} partly overlaps {}; it must be the same memory or apart", name,
                 other.operand.name);
  }
}

}  // namespace

void validate_quantiser(const Quantiser& quantiser, std::int64_t tokens, std::int64_t hidden) {
  if (!quantiser.has_groups() && quantiser.group != 0)
    fail_invalid("quantisation {} has no groups", name_of(quantiser.format));
  if (!quantiser.applies()) return;
  if (!is_known(quantiser.format) || !is_known(quantiser.layout))
    fail_invalid("the quantisation or its scale layout is unknown");
  // A call with no tokens has no scales, and so must have none to pad.
  require_range("the scales' token count", quantiser.all_rows, tokens,
                tokens == 0 ? 0 : kMaxTokens);
  require_range("the first token", quantiser.first_row, 0, quantiser.all_rows - tokens);
  if (!quantiser.has_groups()) {
    if (quantiser.layout == ScaleLayout::kLinear) return;
    fail_invalid("{} has no choice of scale layout", name_of(quantiser.format));
  }
  if (quantiser.format == NormQuantisation::kNvFp4 && quantiser.group != quant::kNvFp4Values)
    fail_invalid("nvfp4 has groups of {}, not {}", quant::kNvFp4Values, quantiser.group);
  if (quantiser.group < 1 || hidden % quantiser.group != 0) {
    fail_invalid("the group size {} of {} does not divide the hidden size {}", quantiser.group,
                 name_of(quantiser.format), hidden);
  }
}

void validate_sizes(const AllReduceOp& op) {
  if (is_moe(op.kind) || !is_float(op.dtype) || !is_known(op.algorithm))
    fail_invalid("the operation, dtype or algorithm is unknown");
  require_range("hidden size", op.hidden, 1, kMaxHidden);
  require_range("token count", op.tokens, 0, kMaxTokens);
  require_range("sm_budget", op.sm_budget, 0, kMaxSmBudget);
  validate_stages(op);
  validate_experts(op.experts, op.dtype);
  validate_quantiser(op.quantiser, op.tokens, op.hidden);
  if (op.is_split()) validate_split(op);
}

void validate(const AllReduceOp& op) {
  validate_sizes(op);
  std::array<Placed, kAllReduceOperands> room;
  std::size_t count = 0;
  for_each_operand(op, [&](const std::byte* data, const Operand& operand) {
    if (operand.count == 0 || (data == nullptr && operand.is_optional())) return;
    if (data == nullptr) fail_invalid("{} is a null pointer", operand.name);
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    if (address % element_bytes(operand.dtype) != 0) {
      fail_invalid("{} at {:#x} is not aligned to its {}-byte elements", operand.name, address,
                   element_bytes(operand.dtype));
    }
    room.at(count++) = {operand, address};
  });
  const std::span placed(room.data(), count);
  for (const Placed& written : placed) {
    if (!written.operand.is_written()) continue;
    for (const Placed& other : placed) {
      if (&other != &written) require_apart(written, other, op.row_bytes());
    }
  }
}

}  // namespace commd
