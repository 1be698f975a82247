// The narrow number formats, and how a block of values gets its scale. Both backends use these, and
// give the same bits. Casts round to nearest even and saturate.
#pragma once

#include <cmath>
#include <cstdint>

#include "commd/types.h"
#include "kernels/base/portable.h"

namespace commd::quant {

inline constexpr float kE4m3Max = 448;
inline constexpr float kInt8Max = 127;
inline constexpr std::uint32_t kInfinity = 0x7F800000;
inline constexpr std::uint32_t kNan = 0x7FFFFFFF;

/// These order as the magnitudes do, with NaN above all. So a NaN reaches its block's scale.
COMMD_HOST_DEVICE inline std::uint32_t magnitude_bits(float value) { return bits_of(value) & kNan; }

COMMD_HOST_DEVICE inline std::uint32_t to_e4m3(float value) {
  constexpr std::uint32_t kLeastNormal = (127 - 6) << 23;
  constexpr float kStepOfSubnormals = 16384;  // Its last place is 2^-9, so adding it rounds.
  if (magnitude_bits(value) > kInfinity) return 0x7F;
  const std::uint32_t size = lesser(magnitude_bits(value), bits_of(kE4m3Max));
  const std::uint32_t subnormal = bits_of(float_of(size) + kStepOfSubnormals) & 0xF;
  const std::uint32_t normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  return (bits_of(value) >> 24 & 0x80) | (size < kLeastNormal ? subnormal : normal);
}

/// For a code without a sign.
COMMD_HOST_DEVICE inline float from_e4m3(std::uint32_t code) {
  if (code == 0x7F) return float_of(kNan);
  return code < 8 ? static_cast<float>(code) * 0x1p-9F : float_of((code + ((127 - 7) << 3)) << 20);
}

/// The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. NaN, which it cannot hold, gives 0.
COMMD_HOST_DEVICE inline std::uint32_t to_e2m1(float value) {
  const std::uint32_t size = lesser(magnitude_bits(value), bits_of(6));
  // From 2^exponent, codes are half of that apart. So are floats 2^22 times as large.
  const std::uint32_t exponent = greater(size >> 23, 127U);
  const std::uint32_t steps = bits_of(float_of(size) + float_of((exponent + 22) << 23)) & 7;
  const std::uint32_t code = steps + 2 * (exponent - 127);
  return magnitude_bits(value) > kInfinity ? 0 : code | (bits_of(value) >> 28 & 8);
}

/// Halves go away from zero. NaN, which int8 cannot hold, gives 0.
COMMD_HOST_DEVICE inline std::uint32_t to_int8(float value) {
  if (magnitude_bits(value) > kInfinity) return 0;
  return static_cast<int>(roundf(greater(lesser(value, kInt8Max), -kInt8Max))) & 0xFF;
}

/// The biased exponent of the least power of two that is no less than `size`; 255 if there is none.
COMMD_HOST_DEVICE inline std::uint32_t exponent_above(float size) {
  const std::uint32_t bits = lesser(magnitude_bits(size), kInfinity);
  return bits <= 0x400000 ? 0 : (bits + 0x7FFFFF) >> 23;
}

constexpr COMMD_HOST_DEVICE bool is_by_expert(Quantisation format) {
  return format >= Quantisation::kFp8ByExpert;
}

/// Whether the sender does the work. Otherwise its rows travel as they are.
constexpr COMMD_HOST_DEVICE bool has_scales(Quantisation format) {
  return format != Quantisation::kNone && !is_by_expert(format);
}

/// Whether it is one of the FP8 formats with a scale for each 128 values. `format` is not kNone.
constexpr COMMD_HOST_DEVICE bool is_fp8_block(Quantisation format) {
  return format <= Quantisation::kFp8BlockUe8m0;
}

/// Whether one float from the caller bears on the scales.
constexpr bool takes_one_factor(Quantisation format) {
  return format == Quantisation::kFp8Token || format == Quantisation::kFp8Tensor ||
         format == Quantisation::kNvFp4;
}

/// How many values share a scale; 0 if a whole row does.
constexpr COMMD_HOST_DEVICE int block_values(Quantisation format) {
  if (is_fp8_block(format)) return 128;
  if (format == Quantisation::kMxFp8) return 32;
  return format == Quantisation::kNvFp4 ? 16 : 0;
}

constexpr COMMD_HOST_DEVICE bool has_byte_scales(Quantisation format) {
  return format == Quantisation::kFp8BlockUe8m0 || format == Quantisation::kMxFp8 ||
         format == Quantisation::kNvFp4;
}

/// For a row. Scales that only fill a word are those of blocks of zeros.
constexpr COMMD_HOST_DEVICE int scale_count(Quantisation format, int hidden) {
  if (!has_scales(format)) return 0;
  const int blocks = block_values(format) == 0 ? 1 : ceil_div(hidden, block_values(format));
  return format == Quantisation::kFp8BlockUe8m0 ? round_up(blocks, 4) : blocks;
}

constexpr COMMD_HOST_DEVICE int scale_bytes(Quantisation format, int hidden) {
  return scale_count(format, hidden) * (has_byte_scales(format) ? 1 : 4);
}

constexpr COMMD_HOST_DEVICE int code_bytes(Quantisation format, int hidden) {
  return format == Quantisation::kNvFp4 ? ceil_div(hidden, 2) : hidden;
}

struct Scale {
  float multiplier;      ///< From a value to what is cast.
  std::uint32_t stored;  ///< A byte, or a float's bits.
};

COMMD_HOST_DEVICE inline float at_least(float size, float floor) {
  return float_of(greater(magnitude_bits(size), bits_of(floor)));
}

COMMD_HOST_DEVICE inline Scale power_of_two_scale(std::uint32_t exponent, bool as_byte) {
  return {float_of(exponent == 255 ? kNan : (254 - exponent) << 23),
          as_byte ? exponent : exponent << 23};
}

/// NVFP4's, where `wanted` has been multiplied by `global`.
COMMD_HOST_DEVICE inline Scale e4m3_scale(float wanted, float global) {
  const std::uint32_t code = to_e4m3(wanted) & 0x7F;
  return {code == 0 ? 0 : global / from_e4m3(code), code};
}

/// The float32 scale that makes `size` the largest E4M3 value.
COMMD_HOST_DEVICE inline Scale row_scale(float size) {
  const float scale = at_least(size / kE4m3Max, 1 / (kE4m3Max * 512));
  return {1 / scale, bits_of(scale)};
}

/// `largest` is the block's greatest magnitude_bits(). `factor` is null, or as Quantisation says.
COMMD_HOST_DEVICE inline Scale scale_of(Quantisation format, std::uint32_t largest,
                                        const float* factor) {
  float size = float_of(largest);
  if (is_fp8_block(format)) {
    size = at_least(size, 1e-4F);
    const float scale = size * (1 / kE4m3Max);
    if (format == Quantisation::kFp8Block) return {kE4m3Max / size, bits_of(scale)};
    return power_of_two_scale(exponent_above(scale), format == Quantisation::kFp8BlockUe8m0);
  }
  if (format == Quantisation::kMxFp8)
    return power_of_two_scale(exponent_above(size / kE4m3Max), true);
  if (format == Quantisation::kNvFp4) {
    const float global = factor == nullptr ? 1 : *factor;
    return e4m3_scale(global * size / 6, global);
  }
  if (factor != nullptr && format == Quantisation::kFp8Tensor)
    return {1 / *factor, bits_of(*factor)};
  if (factor != nullptr && size > *factor) size = *factor;
  return row_scale(size);
}

/// For the formats by expert: from that expert's factor to the multiplier.
COMMD_HOST_DEVICE inline float expert_multiplier(Quantisation format, float factor) {
  return (format == Quantisation::kInt8ByExpert ? kInt8Max : kE4m3Max) * factor;
}

}  // namespace commd::quant
