// Between DLPack and commd::Tensor.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "client/python/array.h"
#include "commd/commd.h"

namespace commd::python {

/// Views of one call's tensors, which it keeps alive. All dimensions but the last count as tokens.
/// It checks what only it can see, strides and leading dimensions, and libcommd checks the rest.
class Operands {
 public:
  Operands() { held_.reserve(kUsualCount); }

  // Of any dtype. One that DType lacks is seen as bytes.
  Tensor read(const char* name, nanobind::handle object);
  Tensor write(const char* name, nanobind::handle object);
  std::optional<Tensor> read_optional(const char* name, nanobind::handle object);
  std::optional<Tensor> write_optional(const char* name, nanobind::handle object);

  /// Of floats, or None. A scalar has one row and one column.
  std::optional<Tensor> read_floats(const char* name, nanobind::handle object);
  // Of floats, with a row for each token. Those that arrange their tokens in several dimensions
  // must all do so in the same way.
  Tensor read_rows(const char* name, nanobind::handle object);
  Tensor write_rows(const char* name, nanobind::handle object);
  /// Holds the last tensor that was read to that rule.
  void require_token_order(const char* name);

  /// An int32 [tokens, words] in ScaleLayout::kPacked, as one row.
  Tensor write_packed(const char* name, nanobind::handle object);

 private:
  static constexpr std::size_t kUsualCount = 8;

  const Array& hold(const char* name, nanobind::handle object, bool writable);

  std::vector<Array> held_;
  // Of the first tensor with several dimensions of tokens.
  const char* ordered_name_ = nullptr;
  std::vector<std::int64_t> ordered_shape_;
};

/// An object with __dlpack__, over the memory that `find(bytes)` gives without the GIL.
nanobind::ndarray<nanobind::array_api> wrap(
    const Buffer& buffer, const std::vector<std::int64_t>& shape, nanobind::handle dtype,
    const std::function<std::shared_ptr<std::byte>(std::int64_t)>& find);

/// The same over new memory in the arena.
inline auto empty(Buffer& buffer, const std::vector<std::int64_t>& shape, nanobind::handle dtype) {
  return wrap(buffer, shape, dtype, [&](std::int64_t bytes) { return buffer.allocate(bytes); });
}

}  // namespace commd::python
