#include "client/operands.h"

#include "kernels/core/fail.h"
#include "kernels/core/text.h"

namespace commd::client {
namespace {

constexpr auto kBad = ErrorCode::kInvalidArgument;

std::string name_device(int device) {
  return device == kHostDevice ? "the CPU" : fmt::format("cuda:{}", device);
}

std::byte* data_of(const char* name, const Tensor& tensor, Expected expected, std::int64_t tokens,
                   std::int64_t hidden) {
  if (tensor.device != expected.device) {
    fail(kBad, "{} is on {}, but the buffer is on {}", name, name_device(tensor.device),
         name_device(expected.device));
  }
  if (tensor.dtype != expected.dtype) {
    fail(kBad, "{} is {}, but the buffer is for {}", name, name_of(tensor.dtype),
         name_of(expected.dtype));
  }
  if (tensor.tokens != tokens || tensor.hidden != hidden) {
    fail(kBad, "{} is {} x {}, but must be {} x {} to match the input", name, tensor.tokens,
         tensor.hidden, tokens, hidden);
  }
  return static_cast<std::byte*>(tensor.data);
}

AllReduceOp plain_sum(Expected expected, const Tensor& input, const Tensor& out,
                      const CallOptions& options) {
  return {.dtype = expected.dtype,
          .weight_dtype = expected.dtype,
          .algorithm = options.algorithm,
          .sm_budget = options.sm_budget,
          .programmatic_launch = options.pdl,
          .tokens = input.tokens,
          .hidden = input.hidden,
          .input = data_of("input", input, expected, input.tokens, input.hidden),
          .output = data_of("out", out, expected, input.tokens, input.hidden)};
}

}  // namespace

AllReduceOp make_op(Expected expected, const Tensor& input, const Tensor& out,
                    const CallOptions& options) {
  const AllReduceOp op = plain_sum(expected, input, out, options);
  validate(op);
  return op;
}

AllReduceOp make_op(Expected expected, const RmsNormOperands& operands,
                    const CallOptions& options) {
  AllReduceOp op = plain_sum(expected, operands.input, operands.out, options);
  op.kind = OpKind::kAllReduceRmsNorm;
  op.eps = operands.eps;
  op.weight_dtype = operands.weight.dtype;
  op.weight = data_of("weight", operands.weight, {op.weight_dtype, expected.device}, 1, op.hidden);
  op.residual_out = data_of("residual_out", operands.residual_out, expected, op.tokens, op.hidden);
  if (operands.residual) {
    op.residual = data_of("residual", *operands.residual, expected, op.tokens, op.hidden);
    if (op.residual == nullptr && op.tokens > 0) fail(kBad, "residual is a null pointer");
  }
  validate(op);
  return op;
}

}  // namespace commd::client
