#include "client/operands.h"

#include <algorithm>

#include "kernels/core/fail.h"
#include "kernels/core/text.h"

namespace commd::client {
namespace {

constexpr auto kBad = ErrorCode::kInvalidArgument;

std::byte* data_of(const char* name, const Tensor& tensor, Expected expected, std::int64_t tokens,
                   std::int64_t hidden) {
  require_device(name, tensor, expected.device);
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

void require_device(std::string_view name, const Tensor& tensor, int device,
                    std::string_view whose) {
  const auto name_device = [](int number) {
    return number == kHostDevice ? "the CPU" : fmt::format("cuda:{}", number);
  };
  if (tensor.device != device)
    fail(kBad, "{} is on {}, but {} is on {}", name, name_device(tensor.device), whose,
         name_device(device));
}

std::byte* checked_data(std::string_view name, const Tensor& tensor, int device,
                        std::initializer_list<DType> dtypes, std::int64_t rows,
                        std::int64_t columns, std::string_view whose) {
  require_device(name, tensor, device, whose);
  if (dtypes.size() > 0 && std::ranges::count(dtypes, tensor.dtype) == 0) {
    fail(kBad, "{} is {}, but must be {}{}", name,
         tensor.dtype == DType::kByte ? "of another dtype" : name_of(tensor.dtype),
         name_of(*dtypes.begin()),
         dtypes.size() == 1 ? "" : fmt::format(" or {}", name_of(dtypes.end()[-1])));
  }
  if (tensor.tokens != rows || tensor.hidden != columns)
    fail(kBad, "{} is {} x {}, but must be {} x {}", name, tensor.tokens, tensor.hidden, rows,
         columns);
  if (rows == 0 || columns == 0) return nullptr;
  if (tensor.data == nullptr) fail(kBad, "{} is a null pointer", name);
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % element_bytes(tensor.dtype) != 0)
    fail(kBad, "{} at {} is not aligned to its {}-byte elements", name, tensor.data,
         element_bytes(tensor.dtype));
  return static_cast<std::byte*>(tensor.data);
}

int checked_size(std::string_view name, std::int64_t size, std::int64_t low, std::int64_t high) {
  require_range(name, size, low, high);
  return static_cast<int>(size);
}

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
