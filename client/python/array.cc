#include "client/python/array.h"

#include <algorithm>

namespace nb = nanobind;

namespace commd::python {
namespace {

/// The start of DLPackExchangeAPI, in major version 1.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older_api;
  void (*allocate)();
  void (*take)();
  void (*give)();
  int (*view)(void* object, nb::dlpack::dltensor* out);  ///< Optional.
};

// Guarded by the GIL.
PyTypeObject* direct_type = nullptr;
const ExchangeApi* direct_api = nullptr;

}  // namespace

bool Array::read_directly(nb::type_object type) {
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) return false;
  const auto* api = static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  if (api->major_version != 1 || api->view == nullptr) return false;
  direct_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  direct_api = api;
  return true;
}

bool Array::is_read_directly(nb::handle object) {
  return direct_type != nullptr && PyObject_TypeCheck(object.ptr(), direct_type) != 0;
}

std::optional<Array> Array::of(nb::handle object, bool writable) {
  Array array;
  if (is_read_directly(object)) {
    const bool shown = direct_api->view(object.ptr(), &array.view_) == 0;
    if (!shown) PyErr_Clear();
    if (!shown || (array.view_.ndim > 0 && array.view_.strides == nullptr)) return std::nullopt;
    array.tensor_ = nb::borrow(object);
    return array;
  }
  if (nb::ndarray<> changeable; writable) {
    if (!nb::try_cast(object, changeable, false)) return std::nullopt;
    array.owner_ = nb::ndarray<nb::ro>(changeable);
  } else if (!nb::try_cast(object, array.owner_, false)) {
    return std::nullopt;
  }
  const nb::ndarray<nb::ro>& owner = array.owner_;
  array.view_ = {owner.data_handle(),
                 {owner.device_type(), owner.device_id()},
                 static_cast<std::int32_t>(owner.ndim()),
                 owner.dtype(),
                 const_cast<std::int64_t*>(owner.shape_ptr()),
                 const_cast<std::int64_t*>(owner.stride_ptr()),
                 owner.byte_offset()};
  return array;
}

bool Array::is_empty() const { return std::ranges::count(shape(), 0) > 0; }

}  // namespace commd::python
