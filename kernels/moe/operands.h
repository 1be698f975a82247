// The memory that a MoeOp touches, and whether the kernels can run it.
#pragma once

#include "kernels/moe/op.h"

namespace commd {

/// What a call makes of one of MoeOp::at.
struct MoeOperand {
  const char* name = "another kind of call's operand";
  std::int64_t bytes = 0;  ///< 0 if the call has no use for it.
  std::int64_t alignment = 1;
  bool is_required = true;
  /// Not 0 if it holds received rows, so that only those in use need be copied.
  int row_bytes = 0;
};

/// The sizes of `op` must be valid.
MoeOperand describe_operand(const MoeOp& op, int operand);

/// Calls `visit(bits, fields...)` for the scalars that the call's Signature lacks, in the order in
/// which a post carries them.
template <class Op, class Visit>
constexpr void for_each_moe_field(Op& op, Visit visit) {
  visit(24, op.tokens, op.max_tokens, op.alignment, op.placement_size);
  for (auto& bytes : op.side_bytes) visit(24, bytes);
  visit(24, op.slots);
  visit(32, op.rows);
  visit(1, op.wide_ids, op.column_major_scales, op.balanced);
  visit(2, op.layout);
  visit(1, op.own_layout, op.counts_loads, op.shrinks);
  visit(8 * kMaxPlanes, op.plane_types);
}

/// Throws kInvalidArgument unless every size of `op` is in range, so that its methods are safe.
void validate_sizes(const MoeOp& op);

/// Throws kInvalidArgument unless the kernels can run `op`, given operands of the stated sizes.
void validate(const MoeOp& op);

}  // namespace commd
