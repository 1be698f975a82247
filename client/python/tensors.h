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

/// Views of one call's arguments, which it keeps alive. All dimensions but the last count as
/// tokens. Each method throws kInvalidArgument for what is not a contiguous tensor.
class Operands {
 public:
  Operands() { held_.reserve(kUsualCount); }

  // Of floats. Every tensor must have the shape of the first, but for a vector.
  Tensor read(const char* name, nanobind::handle object);
  Tensor write(const char* name, nanobind::handle object);
  Tensor read_vector(const char* name, nanobind::handle object);

  // Of any shape, or None. A dtype that DType lacks is seen as bytes.
  std::optional<Tensor> read_any(const char* name, nanobind::handle object);
  std::optional<Tensor> write_any(const char* name, nanobind::handle object);
  /// Of floats, or None. A scalar has one row and one column.
  std::optional<Tensor> read_floats(const char* name, nanobind::handle object);
  /// Of floats in any shape.
  Tensor write_floats(const char* name, nanobind::handle object);
  /// An int32 [tokens, words] in ScaleLayout::kPacked, as one row.
  Tensor write_packed(const char* name, nanobind::handle object);

 private:
  static constexpr std::size_t kUsualCount = 8;

  const Array& hold(const char* name, nanobind::handle object);
  const Array& hold_writable(const char* name, nanobind::handle object);
  [[nodiscard]] Tensor like_first(const char* name, const Array& array) const;

  std::vector<Array> held_;
};

/// An object with __dlpack__, over the memory that `find(bytes)` gives without the GIL.
nanobind::ndarray<nanobind::array_api> wrap(
    const Buffer& buffer, const std::vector<std::int64_t>& shape, int dtype,
    const std::function<std::shared_ptr<std::byte>(std::int64_t)>& find);

/// The same over new memory in the arena.
inline auto empty(Buffer& buffer, const std::vector<std::int64_t>& shape, int dtype) {
  return wrap(buffer, shape, dtype, [&](std::int64_t bytes) { return buffer.allocate(bytes); });
}

}  // namespace commd::python
