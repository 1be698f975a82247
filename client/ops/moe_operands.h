// From the caller's tensors to valid MoE operations. Each throws kInvalidArgument.
#pragma once

#include <string_view>

#include "commd/moe.h"
#include "kernels/moe/op.h"
#include "kernels/moe/token_counts.h"
#include "proto/convert.h"

namespace commd::client {

/// The buffer and the rank that a call is made on.
struct MoeContext {
  Shape shape;
  int rank;
  int world_size;
  int device;
  std::string_view name;
  bool any_shape;  ///< JoinOptions::any_shape
  bool shrinks;    ///< JoinOptions::shrinks
};

/// Its sizes are valid, and it has no outputs yet.
MoeOp describe_dispatch(const MoeContext& context, const DispatchInputs& inputs,
                        Sizing sizing = Sizing::kGiven);

MoeOp make_dispatch(const MoeContext& context, const DispatchInputs& inputs,
                    const DispatchOutputs& outputs, const MoeOptions& options);
MoeOp make_counting_dispatch(const MoeContext& context, const DispatchInputs& inputs,
                             const Tensor& words, const MoeOptions& options);
/// `op` as the receive half of `counting`, which must have sent just what `op` would.
MoeOp as_counted(MoeOp op, const MoeOp& counting);
MoeOp make_combine(const MoeContext& context, const CombineOperands& operands,
                   const MoeOptions& options);
MoeOp make_count_rows(const MoeContext& context, const Routes& routes,
                      const Arrangement& arrangement, const Tensor& words,
                      const MoeOptions& options);
MoeOp describe_balance(const MoeContext& context, const BalanceInputs& inputs);
MoeOp make_balance(const MoeContext& context, const BalanceInputs& inputs,
                   const BalanceOutputs& outputs, const MoeOptions& options);
MoeOp make_prefetch(const MoeContext& context, const PrefetchOperands& operands,
                    const MoeOptions& options);
TokenCountsOp make_token_counts(const MoeContext& context, const Routes& routes,
                                const TokenCounts& counts);

}  // namespace commd::client
