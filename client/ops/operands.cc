#include "client/ops/operands.h"

#include <algorithm>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::client {

void require_device(std::string_view name, const Tensor& tensor, int device,
                    std::string_view whose) {
  const auto name_device = [](int number) {
    return number == kHostDevice ? "the CPU" : fmt::format("cuda:{}", number);
  };
  if (tensor.device != device)
    fail_invalid("{} is on {}, but {} is on {}", name, name_device(tensor.device), whose,
                 name_device(device));
}

std::byte* checked_data(std::string_view name, const Tensor& tensor, int device,
                        std::initializer_list<DType> dtypes, std::int64_t rows,
                        std::int64_t columns, std::string_view whose) {
  require_device(name, tensor, device, whose);
  if (dtypes.size() > 0 && std::ranges::count(dtypes, tensor.dtype) == 0) {
    fail_invalid("{} is {}, but must be {}{}", name,
                 tensor.dtype == DType::kByte ? "of another dtype" : name_of(tensor.dtype),
                 name_of(*dtypes.begin()),
                 dtypes.size() == 1 ? "" : fmt::format(" or {}", name_of(dtypes.end()[-1])));
  }
  if (tensor.tokens != rows || tensor.hidden != columns)
    fail_invalid("{} is {} x {}, but must be {} x {}", name, tensor.tokens, tensor.hidden, rows,
                 columns);
  if (rows == 0 || columns == 0) return nullptr;
  if (tensor.data == nullptr) fail_invalid("{} is a null pointer", name);
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % element_bytes(tensor.dtype) != 0)
    fail_invalid("{} at {} is not aligned to its {}-byte elements", name, tensor.data,
                 element_bytes(tensor.dtype));
  return static_cast<std::byte*>(tensor.data);
}

std::int64_t bytes_of(const Tensor& tensor) {
  std::int64_t bytes = 0;
  const bool overflows = __builtin_mul_overflow(tensor.tokens, tensor.hidden, &bytes) ||
                         __builtin_mul_overflow(bytes, element_bytes(tensor.dtype), &bytes);
  return overflows ? -1 : bytes;
}

int checked_size(std::string_view name, std::int64_t size, std::int64_t low, std::int64_t high) {
  require_range(name, size, low, high);
  return static_cast<int>(size);
}

}  // namespace commd::client
