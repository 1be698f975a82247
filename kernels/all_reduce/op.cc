#include "kernels/all_reduce/op.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/core/fail.h"
#include "kernels/core/group.h"
#include "kernels/core/text.h"

namespace commd {
namespace {

// Two-shot sends fewer bytes but makes a second trip, in which NVLink carries about this much.
constexpr std::int64_t kBytesPerTrip = 512 * kKiB;

struct Operand {
  const char* name;
  std::uintptr_t address;
  std::int64_t bytes;
  DType dtype;

  Operand(const char* name, const std::byte* data, std::int64_t bytes, DType dtype)
      : name(name), address(reinterpret_cast<std::uintptr_t>(data)), bytes(bytes), dtype(dtype) {}

  [[nodiscard]] bool overlaps(const Operand& other) const {
    return bytes > 0 && other.bytes > 0 && address < other.address + other.bytes &&
           other.address < address + bytes;
  }
};

void validate_scalars(const AllReduceOp& op) {
  constexpr auto kBad = ErrorCode::kInvalidArgument;
  if (op.kind > OpKind::kAllReduceRmsNorm || op.dtype > DType::kFloat32 ||
      op.algorithm > Algorithm::kTwoShot) {
    fail(kBad, "the operation, dtype or algorithm is unknown");
  }
  require_range("hidden size", op.hidden, 1, kMaxHidden);
  require_range("token count", op.tokens, 0, kMaxTokens);
  require_range("sm_budget", op.sm_budget, 0, kMaxSmBudget);
  if (!op.has_norm()) return;
  if (op.weight_dtype != op.dtype && op.weight_dtype != DType::kFloat32) {
    fail(kBad, "weight is {}; it must be float32 or the input's {}", name_of(op.weight_dtype),
         name_of(op.dtype));
  }
  if (!std::isfinite(op.eps) || op.eps < 0) fail(kBad, "eps {} is negative or not finite", op.eps);
}

void validate_operands(const AllReduceOp& op) {
  constexpr auto kBad = ErrorCode::kInvalidArgument;
  const std::int64_t bytes = op.tensor_bytes();
  const std::int64_t norm_bytes = op.has_norm() ? bytes : 0;
  const Operand input("input", op.input, bytes, op.dtype);
  const Operand residual("residual", op.residual, op.residual == nullptr ? 0 : norm_bytes,
                         op.dtype);
  const Operand weight("weight", op.weight, norm_bytes == 0 ? 0 : op.weight_bytes(),
                       op.weight_dtype);
  const Operand out("out", op.output, bytes, op.dtype);
  const Operand residual_out("residual_out", op.residual_out, norm_bytes, op.dtype);

  for (const Operand& operand : {input, residual, weight, out, residual_out}) {
    if (operand.bytes == 0) continue;
    if (operand.address == 0) fail(kBad, "{} is a null pointer", operand.name);
    if (operand.address % element_bytes(operand.dtype) != 0) {
      fail(kBad, "{} at {:#x} is not aligned to its {}-byte elements", operand.name,
           operand.address, element_bytes(operand.dtype));
    }
  }
  if (out.overlaps(residual_out)) fail(kBad, "out and residual_out overlap");
  for (const Operand& written : {out, residual_out}) {
    if (written.overlaps(weight)) fail(kBad, "{} overlaps weight", written.name);
    for (const Operand& read : {input, residual}) {
      if (written.overlaps(read) && written.address != read.address) {
        fail(kBad, "{} partly overlaps {}; it must be the same memory or apart", written.name,
             read.name);
      }
    }
  }
}

}  // namespace

AllReduceOp AllReduceOp::rows(std::int64_t first, std::int64_t count) const {
  const auto advanced = [&](auto* data) { return data ? data + first * row_bytes() : nullptr; };
  AllReduceOp part = *this;
  part.tokens = count;
  part.input = advanced(input);
  part.residual = advanced(residual);
  part.output = advanced(output);
  part.residual_out = advanced(residual_out);
  return part;
}

void validate(const AllReduceOp& op) {
  validate_scalars(op);
  validate_operands(op);
}

Algorithm choose_algorithm(const AllReduceOp& op, int world_size) {
  if (op.algorithm != Algorithm::kAuto) return op.algorithm;
  const std::int64_t one_shot_bytes = op.tensor_bytes() * (world_size - 1);
  const std::int64_t two_shot_bytes = 2 * one_shot_bytes / world_size;
  return one_shot_bytes - two_shot_bytes <= kBytesPerTrip ? Algorithm::kOneShot
                                                          : Algorithm::kTwoShot;
}

std::int64_t all_reduce_slot_bytes(std::int64_t tensor_bytes, int world_size) {
  // Two ranks receive each row once. More receive it twice: in pieces, then summed.
  const std::int64_t received_bytes = tensor_bytes * std::min(world_size - 1, 2);
  return std::min(Slot::kPayloadOffset + std::max(received_bytes, kMiB), Slot::kMaxBytes);
}

}  // namespace commd
