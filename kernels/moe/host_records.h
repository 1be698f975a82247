// Moving and summing a token's rows on the CPU.
#pragma once

#include <span>

#include "kernels/moe/plan.h"

namespace commd::host {

/// `largest` is the whole input's, if MoeOp::needs_tensor_largest().
void write_record(const MoeOp& op, const MoePlan& plan, std::int64_t token, std::uint32_t largest,
                  std::byte* record);

/// `multiplier` counts only for the formats by expert.
void read_record(const MoeOp& op, const MoePlan& plan, const std::byte* record, int row,
                 float multiplier);

/// In FP32 and in order, rounded once. With no terms, the sum is +0.
void sum_terms(DType dtype, std::span<const Term> terms, int count, std::byte* out);

}  // namespace commd::host
