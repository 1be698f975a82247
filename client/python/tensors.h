// Between DLPack and commd::Tensor.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <vector>

#include "commd/commd.h"

namespace commd::python {

/// Views of one call's arguments, which it keeps alive. All dimensions but the last count as
/// tokens. Each method throws kInvalidArgument for what is not a contiguous float tensor.
class Operands {
 public:
  /// Every tensor must have the shape of the first.
  Tensor read(const char* name, nanobind::handle object);
  Tensor write(const char* name, nanobind::handle object);
  Tensor read_vector(const char* name, nanobind::handle object);

 private:
  using Array = nanobind::ndarray<nanobind::ro>;

  const Array& hold(const char* name, nanobind::handle object);
  [[nodiscard]] Tensor like_first(const char* name, const Array& array) const;

  std::array<Array, 5> held_;
  std::size_t count_ = 0;
};

/// An object with __dlpack__, over new memory in the arena.
nanobind::ndarray<nanobind::array_api> empty(AllReduceBuffer& buffer,
                                             const std::vector<std::int64_t>& shape, int dtype);

}  // namespace commd::python
