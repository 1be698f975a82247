// The memory that an AllReduceOp touches, and whether the kernels can run it.
#pragma once

#include <cstdint>

#include "kernels/all_reduce/op.h"

namespace commd {

/// Where daemon launch copies an operand that is outside the arena. An output may share its place
/// with an input, since a token's outputs are written only after its inputs have been read.
enum class Staged : std::uint8_t {
  kFirstTensor,
  kSecondTensor,
  kFirstWeight,
  kSecondWeight,
  kFactor,
  kCodes,
  kScales,
  kFinalized,  ///< Not copied: the worker sums its expert rows into the first tensor.
};

/// What a call makes of one of its pointers.
struct Operand {
  enum Use : std::uint8_t { kRead, kOptionalRead, kWritten, kOptionalWritten };
  static constexpr std::int64_t kNotRows = -1;

  const char* name;
  Use use;
  Staged staged;
  DType dtype;
  std::int64_t count;  ///< 0 if the call has no use for it.
  /// Of a tensor with a row for each token. Two such may share the memory of their common tokens.
  std::int64_t first_token = kNotRows;

  [[nodiscard]] std::int64_t bytes() const { return count * element_bytes(dtype); }
  [[nodiscard]] bool is_written() const { return use >= kWritten; }
  [[nodiscard]] bool is_optional() const { return use == kOptionalRead || use == kOptionalWritten; }
};

inline constexpr int kAllReduceOperands = 13;
/// The first so many are all that a sum or a plain norm has.
inline constexpr int kPlainOperands = 5;

/// Calls `visit(pointer, operand)` for each pointer of an AllReduceOp whose sizes are valid.
template <class Op, class Visit>
void for_each_operand(Op& op, Visit visit) {
  using enum Operand::Use;
  using enum Staged;
  const auto rows = [&](const char* name, Operand::Use use, Staged staged, bool used,
                        AllReduceOp::Range range) {
    return Operand{name, use, staged, op.dtype, used ? range.count * op.hidden : 0, range.first};
  };
  const auto weight = [&](const char* name, Staged staged, const Norm& norm) {
    return Operand{name, op.is_sandwich() ? kOptionalRead : kRead, staged, norm.weight_dtype,
                   norm.applies && op.tokens > 0 ? op.hidden : 0};
  };
  const AllReduceOp::Range all{0, op.tokens};
  const AllReduceOp::Range own = op.input_range();
  auto& experts = op.experts;
  auto& quantiser = op.quantiser;

  visit(op.input, rows("input", kRead, kFirstTensor, !experts.replace_input(), own));
  visit(op.residual, rows("residual", kOptionalRead, kSecondTensor, op.has_residual(), all));
  visit(op.norm.weight, weight("weight", kFirstWeight, op.norm));
  visit(op.output, rows("out", quantiser.applies() ? kOptionalWritten : kWritten, kFirstTensor,
                        op.norm.applies || !op.has_residual(), op.output_range()));
  visit(op.residual_out, rows("residual_out", kWritten, kSecondTensor, op.has_residual(), all));
  visit(op.post_norm.weight, weight("the post norm's weight", kSecondWeight, op.post_norm));

  const bool mapped = experts.form == Experts::kMapped;
  std::int64_t choices = 0;
  if (experts.replace_input() && own.count > 0 && experts.top_k > 0) {
    choices = experts.first_choice(own.count - 1) +
              std::int64_t{experts.top_k - 1} * experts.choice_step() + 1;
  }
  const std::int64_t expert_rows = mapped && choices > 0 ? experts.rows : choices;
  visit(experts.data,
        Operand{"the expert rows", kRead, kFinalized, op.dtype, expert_rows * op.hidden});
  visit(experts.row_map,
        Operand{"row_map", kRead, kFinalized, DType::kInt32, mapped ? choices : 0});
  visit(experts.weights,
        Operand{"the expert weights", kOptionalRead, kFinalized, experts.weight_dtype, choices});
  visit(experts.shared, rows("shared", kOptionalRead, kFinalized, experts.replace_input(), own));

  const std::int64_t quantised = quantiser.applies() ? op.tokens : 0;
  const bool is_static = quantiser.format == NormQuantisation::kFp8Static;
  const bool has_factor =
      quantised > 0 && (is_static || quantiser.format == NormQuantisation::kNvFp4);
  const DType scale_dtype = quantiser.has_groups() && quantiser.layout == ScaleLayout::kLinear
                                ? DType::kByte
                                : DType::kInt32;
  const std::int64_t scale_bytes = quantised > 0 ? quantiser.grid(op.hidden).bytes() : 0;
  visit(quantiser.factor, Operand{"factor", is_static ? kRead : kOptionalRead, kFactor,
                                  DType::kFloat32, has_factor ? 1 : 0});
  visit(quantiser.codes, Operand{"codes", kWritten, kCodes, DType::kByte,
                                 quantised * quantiser.code_bytes(op.hidden)});
  visit(quantiser.scales, Operand{"scales", kWritten, kScales, scale_dtype,
                                  scale_bytes / element_bytes(scale_dtype)});
}

/// Calls `visit(bits, fields...)` for the scalars that the call's Signature lacks, in the order in
/// which a post carries them. A short post has only the first few: those that a sum or a norm can
/// use with no quantiser and no expert rows.
template <class Op, class Visit>
constexpr void for_each_field(Op& op, bool short_post, Visit visit) {
  visit(32, op.tokens);
  visit(8, op.norm.weight_dtype);
  visit(32, op.norm.eps, op.weight_bias);
  if (short_post) return;
  visit(1, op.norm.applies, op.post_norm.applies, op.scaled);
  visit(2, op.experts.form, op.quantiser.layout);
  visit(3, op.post_norm.weight_dtype, op.experts.weight_dtype);
  visit(16, op.experts.top_k, op.quantiser.group);
  visit(31, op.experts.rows, op.experts.first_token, op.quantiser.first_row, op.quantiser.all_rows);
  visit(32, op.post_norm.eps, op.input_scale, op.residual_scale, op.experts.scale);
}

// These throw kInvalidArgument.

void validate_quantiser(const Quantiser& quantiser, std::int64_t tokens, std::int64_t hidden);
/// Checks all but the pointers.
void validate_sizes(const AllReduceOp& op);
/// Unless this throws, the kernels can run `op`, given operands of the stated sizes.
void validate(const AllReduceOp& op);

}  // namespace commd
