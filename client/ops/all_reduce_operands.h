// From the caller's arguments to a valid AllReduceOp. Each throws kInvalidArgument.
#pragma once

#include <cstdint>
#include <optional>

#include "commd/commd.h"
#include "kernels/all_reduce/op.h"

namespace commd::client {

/// What a call must suit.
struct AllReduceContext {
  DType dtype;
  int device;
  int rank;
  int world_size;
  std::optional<std::int64_t> one_shot_max_bytes;
  bool any_dtype = false;
  bool relayed = false;
};

/// What every call has. Only a gather or a scatter has counts.
struct AllReduceCall {
  OpKind kind;
  const CallOptions& options;
  TokenSplit counts{};
};

AllReduceOp make_op(const AllReduceContext& context, const AllReduceCall& call);
AllReduceOp make_op(const AllReduceContext& context, const AllReduceCall& call, const Tensor& input,
                    const Tensor& out);
AllReduceOp make_op(const AllReduceContext& context, const AllReduceCall& call,
                    const SandwichOperands& operands);

/// Without its pointers.
Quantiser make_quantiser(NarrowFormat format, std::int64_t tokens, std::int64_t hidden);

}  // namespace commd::client
