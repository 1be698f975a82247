// Between DLPack and commd::Tensor.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "commd/commd.h"

namespace commd::python {

/// Views of one call's arguments, which it keeps alive. All dimensions but the last count as
/// tokens. Each method throws kInvalidArgument for what is not a contiguous tensor.
class Operands {
 public:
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
  using Array = nanobind::ndarray<nanobind::ro>;

  const Array& hold(const char* name, nanobind::handle object);
  const Array& hold_writable(const char* name, nanobind::handle object);
  [[nodiscard]] Tensor like_first(const char* name, const Array& array) const;

  std::vector<Array> held_;
};

/// An object with __dlpack__, over new memory in the arena.
nanobind::ndarray<nanobind::array_api> empty(Buffer& buffer, const std::vector<std::int64_t>& shape,
                                             int dtype);

}  // namespace commd::python
