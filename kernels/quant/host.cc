#include "kernels/quant/host.h"

#include <algorithm>
#include <cstring>

#include "kernels/core/host_formats.h"

namespace commd::quant {

COMMD_VECTORISED std::uint32_t find_largest(DType dtype, const std::byte* values,
                                            std::int64_t count) {
  if (dtype == DType::kFloat32) {
    std::uint32_t largest = 0;
    for (std::int64_t i = 0; i < count; ++i)
      largest = std::max(largest, magnitude_bits(reinterpret_cast<const float*>(values)[i]));
    return largest;
  }
  const auto* bits = reinterpret_cast<const std::uint16_t*>(values);
  std::uint16_t largest = 0;
  for (std::int64_t i = 0; i < count; ++i)
    largest = std::max<std::uint16_t>(largest, bits[i] & host::kNan16);
  return bits_of(dtype == DType::kFloat16 ? host::Float16::widen(largest)
                                          : host::BFloat16::widen(largest));
}

COMMD_VECTORISED void cast_values(Quantisation format, DType dtype, const std::byte* values,
                                  int count, float multiplier, std::byte* codes) {
  host::with_format(dtype, [&]<class Format>(Format) {
    const auto scaled = [&](int i) {
      return Format::widen(reinterpret_cast<const Format::Bits*>(values)[i]) * multiplier;
    };
    if (format == Quantisation::kNvFp4) {
      for (int i = 0; i < count; i += 2) {
        const std::uint32_t high = i + 1 < count ? to_e2m1(scaled(i + 1)) : 0;
        codes[i / 2] = static_cast<std::byte>(to_e2m1(scaled(i)) | high << 4);
      }
    } else if (format == Quantisation::kInt8ByExpert) {
      for (int i = 0; i < count; ++i) codes[i] = static_cast<std::byte>(to_int8(scaled(i)));
    } else {
      for (int i = 0; i < count; ++i) codes[i] = static_cast<std::byte>(to_e4m3(scaled(i)));
    }
  });
}

COMMD_VECTORISED void cast_quotients(DType dtype, const std::byte* values, int count, float divisor,
                                     std::byte* codes) {
  host::with_format(dtype, [&]<class Format>(Format) {
    const auto* bits = reinterpret_cast<const Format::Bits*>(values);
    for (int i = 0; i < count; ++i)
      codes[i] = static_cast<std::byte>(to_e4m3(Format::widen(bits[i]) / divisor));
  });
}

void quantise_row(Quantisation format, DType dtype, const std::byte* values, int count,
                  const float* factor, std::uint32_t tensor_largest, std::byte* codes,
                  std::byte* scales) {
  const int block = block_values(format) == 0 ? count : block_values(format);
  const std::size_t width = has_byte_scales(format) ? 1 : 4;
  for (int index = 0; index < scale_count(format, count); ++index) {
    const int first = std::min(index * block, count);
    const int length = std::min(block, count - first);
    const std::byte* part = values + first * element_bytes(dtype);
    const Scale scale = scale_of(
        format,
        format == Quantisation::kFp8Tensor ? tensor_largest : find_largest(dtype, part, length),
        factor);
    cast_values(format, dtype, part, length, scale.multiplier, codes + code_bytes(format, first));
    std::memcpy(scales + index * width, &scale.stored, width);
  }
}

}  // namespace commd::quant
