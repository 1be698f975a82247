// Reads a Python object's memory through DLPack.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <span>

namespace commd::python {

/// Keeps the memory alive. Its sizes are valid until Python code next runs.
class Array {
 public:
  using Sizes = std::span<const std::int64_t>;

  /// Empty if DLPack cannot show the object, or cannot let it be written.
  static std::optional<Array> of(nanobind::handle object, bool writable);

  /// Lets of() take instances of `type` as they are, with no capsule, if that has DLPack's C
  /// exchange API. They must all be writable. This serves one type.
  static bool read_directly(nanobind::type_object type);
  static bool is_read_directly(nanobind::handle object);

  [[nodiscard]] void* data() const {
    return static_cast<std::byte*>(view_.data) + view_.byte_offset;
  }
  [[nodiscard]] nanobind::dlpack::device device() const { return view_.device; }
  [[nodiscard]] nanobind::dlpack::dtype dtype() const { return view_.dtype; }
  [[nodiscard]] Sizes shape() const { return {view_.shape, static_cast<std::size_t>(view_.ndim)}; }
  [[nodiscard]] Sizes strides() const { return {view_.strides, shape().size()}; }
  [[nodiscard]] bool is_empty() const;

 private:
  nanobind::dlpack::dltensor view_;
  // One of these holds it.
  nanobind::object tensor_;
  nanobind::ndarray<nanobind::ro> owner_;
};

}  // namespace commd::python
