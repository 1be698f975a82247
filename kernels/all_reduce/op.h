#pragma once

#include <cstddef>
#include <cstdint>

#include "commd/types.h"
#include "kernels/core/signature.h"

namespace commd {

/// One all-reduce call. Operands are contiguous [tokens, hidden] of `dtype`, but for the weight.
///
///   kAllReduce:         output = round(sum of inputs, in FP32 and rank order)
///   kAllReduceRmsNorm:  residual_out = round(that sum + residual)
///                       output = round(residual_out * rsqrt(mean(residual_out^2) + eps) * weight)
struct AllReduceOp {
  OpKind kind = OpKind::kAllReduce;
  DType dtype = DType::kBFloat16;
  DType weight_dtype = DType::kBFloat16;
  Algorithm algorithm = Algorithm::kAuto;
  int sm_budget = 0;  ///< 0 leaves room on the GPU for a second operation.
  bool programmatic_launch = false;
  float eps = 0;
  std::int64_t tokens = 0;
  std::int64_t hidden = 0;

  const std::byte* input = nullptr;
  const std::byte* residual = nullptr;  ///< Optional.
  const std::byte* weight = nullptr;
  std::byte* output = nullptr;
  std::byte* residual_out = nullptr;

  [[nodiscard]] bool has_norm() const { return kind == OpKind::kAllReduceRmsNorm; }
  [[nodiscard]] std::int64_t row_bytes() const { return hidden * element_bytes(dtype); }
  [[nodiscard]] std::int64_t tensor_bytes() const { return tokens * row_bytes(); }
  [[nodiscard]] std::int64_t weight_bytes() const { return hidden * element_bytes(weight_dtype); }

  /// The same call on `count` rows from `first`.
  [[nodiscard]] AllReduceOp rows(std::int64_t first, std::int64_t count) const;
};

/// Throws kInvalidArgument unless the kernels can run `op`, given operands of the stated sizes.
void validate(const AllReduceOp& op);

/// The algorithm that runs `op`; never kAuto.
Algorithm choose_algorithm(const AllReduceOp& op, int world_size);

/// The size of each of a rank's two slots, for calls of up to `tensor_bytes`. Larger calls reuse
/// the slot, so it stops growing at Slot::kMaxBytes.
std::int64_t all_reduce_slot_bytes(std::int64_t tensor_bytes, int world_size);

}  // namespace commd
