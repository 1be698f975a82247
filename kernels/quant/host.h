// Quantising rows of `count` values on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/quant/formats.h"

namespace commd::quant {

/// The greatest magnitude_bits().
std::uint32_t find_largest(DType dtype, const std::byte* values, std::int64_t count);

/// Casts each value times `multiplier`.
void cast_values(Quantisation format, DType dtype, const std::byte* values, int count,
                 float multiplier, std::byte* codes);

/// Casts each value over `divisor` to E4M3.
void cast_quotients(DType dtype, const std::byte* values, int count, float divisor,
                    std::byte* codes);

/// For a format with scales. `tensor_largest` counts only for Quantisation::kFp8Tensor.
void quantise_row(Quantisation format, DType dtype, const std::byte* values, int count,
                  const float* factor, std::uint32_t tensor_largest, std::byte* codes,
                  std::byte* scales);

}  // namespace commd::quant
