// From the caller's tensors to a valid AllReduceOp. Each throws kInvalidArgument.
#pragma once

#include "commd/commd.h"
#include "kernels/all_reduce/op.h"

namespace commd::client {

/// What a buffer requires of every tensor.
struct Expected {
  DType dtype;
  int device;
};

AllReduceOp make_op(Expected expected, const Tensor& input, const Tensor& out,
                    const CallOptions& options);
AllReduceOp make_op(Expected expected, const RmsNormOperands& operands, const CallOptions& options);

}  // namespace commd::client
