#include "client/python/tensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <string>

#include "client/python/scalars.h"

namespace nb = nanobind;

namespace commd::python {
namespace {

using Shape = Array::Sizes;
using nb::dlpack::dtype_code;

/// In the order of DType.
constexpr std::array<nb::dlpack::dtype, 6> kDTypes{
    {{static_cast<std::uint8_t>(dtype_code::Bfloat), 16, 1},
     {static_cast<std::uint8_t>(dtype_code::Float), 16, 1},
     {static_cast<std::uint8_t>(dtype_code::Float), 32, 1},
     {static_cast<std::uint8_t>(dtype_code::Int), 32, 1},
     {static_cast<std::uint8_t>(dtype_code::Int), 64, 1},
     {static_cast<std::uint8_t>(dtype_code::UInt), 8, 1}}};

[[noreturn]] void refuse(const char* name, const std::string& problem) {
  throw Error(ErrorCode::kInvalidArgument, std::string(name) + " " + problem);
}

std::string to_text(Shape shape) {
  std::string text;
  for (const std::int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::optional<DType> dtype_of(nb::dlpack::dtype dtype) {
  const auto* found = std::ranges::find(kDTypes, dtype);
  return found == kDTypes.end() ? std::nullopt
                                : std::optional(static_cast<DType>(found - kDTypes.begin()));
}

/// DLPack has fewer than 24 kinds, and their widths are powers of two up to 16 bytes.
std::uint8_t byte_type_of(nb::dlpack::dtype dtype) {
  const unsigned bytes = (dtype.bits * dtype.lanes + 7U) / 8;
  if (dtype == kDTypes.back()) return 0;
  return static_cast<std::uint8_t>((1 + 5 * dtype.code + std::countr_zero(bytes)) % 128);
}

int device_of(const char* name, const Array& array) {
  const int type = array.device().device_type;
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return kHostDevice;
  if (type == nb::device::cuda::value) return array.device().device_id;
  refuse(name, "is on DLPack device type " + std::to_string(type) + ", not the CPU or a CUDA GPU");
}

Tensor view(const char* name, const Array& array) {
  const Shape shape = array.shape();
  if (shape.empty()) refuse(name, "is a scalar; it needs at least one dimension");
  std::int64_t tokens = 1;
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    if (shape[axis] > 1 && array.strides()[axis] != stride && !array.is_empty()) {
      refuse(name, "of shape " + to_text(shape) + " has strides " + to_text(array.strides()) +
                       "; it must be contiguous");
    }
    if (axis + 1 < shape.size()) tokens *= shape[axis];
  }
  const std::optional<DType> dtype = dtype_of(array.dtype());
  const std::int64_t width = dtype ? 1 : (array.dtype().bits * array.dtype().lanes + 7) / 8;
  return {array.data(),         dtype.value_or(DType::kByte), tokens,
          shape.back() * width, device_of(name, array),       byte_type_of(array.dtype())};
}

Tensor view_floats(const char* name, const Array& array) {
  const Tensor tensor = view(name, array);
  if (is_float(tensor.dtype)) return tensor;
  const nb::dlpack::dtype dtype = array.dtype();
  constexpr std::array kKinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const std::string kind = dtype.code < kKinds.size() ? kKinds.at(dtype.code) : "another float";
  refuse(name, "is " + kind + std::to_string(dtype.bits) + ", not bfloat16, float16 or float32");
}

/// Refuses what a PyTorch tensor can be without DLPack showing it.
void require_plain_memory(const char* name, nb::handle object, const Array& array) {
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  if (!Array::is_read_directly(object)) return;
  const bool is_complex = array.dtype().code == static_cast<std::uint8_t>(dtype_code::Complex);
  if (object.attr(is_neg)().is(Py_True) || (is_complex && object.attr("is_conj")().is(Py_True)))
    refuse(name, "is a conjugated or negated view; clone it");
  // With no storage, its address is only its offset. Real memory is seldom so low, so that is asked
  // for seldom.
  constexpr std::uintptr_t kUsualAddresses = std::uintptr_t{1} << 44;
  const auto address = reinterpret_cast<std::uintptr_t>(array.data());
  if (address < kUsualAddresses && !array.is_empty() &&
      address == nb::cast<std::uintptr_t>(object.attr("storage_offset")()) *
                     nb::cast<std::uintptr_t>(object.attr("element_size")()))
    refuse(name, "has no storage; it is a wrapper or a fake tensor, or its memory was freed");
}

}  // namespace

const Array& Operands::hold(const char* name, nb::handle object, bool writable) {
  nb::object exported;
  if (!Array::is_read_directly(object)) {
    static const nb::handle to_dlpack =
        nb::object(nb::module_::import_("commd._frameworks").attr("export")).release();
    object = exported = to_dlpack(name, object);
  }
  std::optional<Array> array = Array::of(object, writable);
  if (!array) {
    refuse(name, writable
                     ? "cannot be written through DLPack; is it read-only, or not dense?"
                     : "cannot be read through DLPack; check its dtype, layout and byte order");
  }
  require_plain_memory(name, object, *array);
  return held_.emplace_back(std::move(*array));
}

Tensor Operands::read(const char* name, nb::handle object) {
  return view(name, hold(name, object, false));
}

Tensor Operands::write(const char* name, nb::handle object) {
  return view(name, hold(name, object, true));
}

std::optional<Tensor> Operands::read_optional(const char* name, nb::handle object) {
  return object.is_none() ? std::nullopt : std::optional(read(name, object));
}

std::optional<Tensor> Operands::write_optional(const char* name, nb::handle object) {
  return object.is_none() ? std::nullopt : std::optional(write(name, object));
}

std::optional<Tensor> Operands::read_floats(const char* name, nb::handle object) {
  if (object.is_none()) return std::nullopt;
  const Array& array = hold(name, object, false);
  const std::optional<DType> dtype = dtype_of(array.dtype());
  if (!array.shape().empty() || !dtype) return view_floats(name, array);
  return Tensor{array.data(), *dtype, 1, 1, device_of(name, array)};
}

Tensor Operands::read_rows(const char* name, nb::handle object) {
  const Tensor tensor = view_floats(name, hold(name, object, false));
  require_token_order(name);
  return tensor;
}

Tensor Operands::write_rows(const char* name, nb::handle object) {
  const Tensor tensor = view_floats(name, hold(name, object, true));
  require_token_order(name);
  return tensor;
}

void Operands::require_token_order(const char* name) {
  const Shape shape = held_.back().shape();
  if (shape.size() <= 2) return;
  if (ordered_name_ == nullptr) {
    ordered_name_ = name;
    ordered_shape_.assign(shape.begin(), shape.end());
  } else if (!std::ranges::equal(shape.first(shape.size() - 1),
                                 Shape(ordered_shape_).first(ordered_shape_.size() - 1))) {
    refuse(name, "has shape " + to_text(shape) + ", but " + ordered_name_ + " has " +
                     to_text(ordered_shape_));
  }
}

Tensor Operands::write_packed(const char* name, nb::handle object) {
  const Array& array = hold(name, object, true);
  const Shape shape = array.shape();
  if (shape.size() != 2 || dtype_of(array.dtype()) != DType::kInt32)
    refuse(name, "of shape " + to_text(shape) + " must be int32 [tokens, words] to be packed");
  const std::array<std::int64_t, 2> strides{1, (shape[0] + 3) / 4 * 4};
  for (const std::size_t axis : {0, 1}) {
    if (array.is_empty() || shape[axis] == 1 || array.strides()[axis] == strides.at(axis)) continue;
    refuse(name,
           "has strides " + to_text(array.strides()) + "; packed ones are " + to_text(strides));
  }
  const std::int64_t words = array.is_empty() ? 0 : (shape[1] - 1) * strides[1] + shape[0];
  return {array.data(), DType::kInt32, 1, words, device_of(name, array)};
}

nb::ndarray<nb::array_api> wrap(
    const Buffer& buffer, const std::vector<std::int64_t>& shape, nb::handle dtype_name,
    const std::function<std::shared_ptr<std::byte>(std::int64_t)>& find) {
  const auto dtype = choice<DType>("dtype", dtype_name);
  std::int64_t bytes = element_bytes(dtype);
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes))
      refuse("shape", to_text(shape) + " is negative or overflows");
  }
  using Block = std::shared_ptr<std::byte>;
  auto block = std::make_unique<Block>();
  {
    const WithoutGil unlocked;
    *block = find(bytes);
  }
  void* data = block->get();
  const nb::capsule owner(block.release(),
                          [](void* held) noexcept { delete static_cast<Block*>(held); });
  const std::vector<std::size_t> sizes(shape.begin(), shape.end());
  const bool host = buffer.device() == kHostDevice;
  return {data,
          sizes.size(),
          sizes.data(),
          owner,
          nullptr,
          kDTypes.at(static_cast<std::size_t>(dtype)),
          host ? nb::device::cpu::value : nb::device::cuda::value,
          host ? 0 : buffer.device()};
}

}  // namespace commd::python
