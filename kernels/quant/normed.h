// Quantising a norm's output: each format's scale, and where scales lie. Both backends use these.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/quant/formats.h"

namespace commd::quant {

inline constexpr int kNvFp4Values = block_values(Quantisation::kNvFp4);

/// exponent_above(max(size / 448, 1e-10)), with no division: 448 is 1.75 * 2^8.
COMMD_HOST_DEVICE inline std::uint32_t group_exponent(std::uint32_t size_bits) {
  constexpr std::uint32_t kLeast = 127 - 33;
  if (size_bits >= kInfinity) return 255;
  return greater((size_bits + 0x1FFFFF) >> 23, kLeast + 8) - 8;
}

/// `largest` is the greatest magnitude_bits() of the values that share the scale. This is not for
/// kFp8Token, which divides by its row_scale(); for some values a product would round differently.
COMMD_HOST_DEVICE inline Scale multiplied_scale(NormQuantisation format, std::uint32_t largest,
                                                float factor) {
  const float size = float_of(largest);
  if (format == NormQuantisation::kFp8Static) return {1 / factor, 0};
  if (format == NormQuantisation::kFp8Group)
    return power_of_two_scale(group_exponent(largest), true);
  return e4m3_scale(factor * (size * (1.0F / 6)), factor);
}

/// A call's scales, as `columns` bytes for each of `rows` tokens. Every layout keeps each four
/// columns of a row together, and all but kLinear pad with zeros.
struct ScaleGrid {
  ScaleLayout layout = ScaleLayout::kLinear;
  int columns = 0;
  int rows = 0;
  // What follows from those, so that a kernel finds a scale's place with no branch.
  int row_mask = layout == ScaleLayout::kPacked ? 0 : tile_rows() - 1;
  int row_bytes =
      layout == ScaleLayout::kLinear ? columns : 4 * (layout == ScaleLayout::kPacked ? 1 : words());
  int inner_row_bytes = layout == ScaleLayout::kTiled128x4 ? 16 : 4;
  int word_stride = layout == ScaleLayout::kPacked ? padded_rows() : tile_rows();
  int padded_column = layout == ScaleLayout::kLinear || columns % 4 == 0 ? -1 : columns - 1;

  [[nodiscard]] COMMD_HOST_DEVICE int words() const { return ceil_div(columns, 4); }

  [[nodiscard]] COMMD_HOST_DEVICE int padded_rows() const {
    return (rows + tile_rows() - 1) & -tile_rows();
  }

  [[nodiscard]] COMMD_HOST_DEVICE std::int64_t bytes() const {
    if (layout == ScaleLayout::kLinear) return std::int64_t{rows} * columns;
    const int cut = layout == ScaleLayout::kPacked ? padded_rows() - rows : 0;
    return 4 * (std::int64_t{padded_rows()} * words() - cut);
  }

  [[nodiscard]] COMMD_HOST_DEVICE std::int64_t row_offset(int row) const {
    const int inner = row & row_mask;
    return std::int64_t{row - inner} * row_bytes +
           ((inner & 31) * inner_row_bytes + (inner >> 5) * 4);
  }

  /// `row` is the scales' address plus a row_offset(). The last column also pads its word.
  COMMD_HOST_DEVICE void store(std::byte* row, int column, std::uint32_t scale) const {
    std::byte* word = row + std::int64_t{column & ~3} * word_stride;
    word[column & 3] = static_cast<std::byte>(scale);
    if (column != padded_column) return;
    COMMD_NO_UNROLL
    for (int spare = (column & 3) + 1; spare < 4; ++spare) word[spare] = std::byte{0};
  }

  /// Zeroes the rows past the last, for `threads` threads together.
  COMMD_HOST_DEVICE void pad_rows(std::byte* scales, int thread, int threads) const {
    const int last_tile = padded_rows() - tile_rows();
    if (rows == padded_rows()) return;
    auto* first = reinterpret_cast<std::uint32_t*>(scales + row_offset(last_tile));
    const bool packed = layout == ScaleLayout::kPacked;
    COMMD_NO_UNROLL
    for (int at = thread; at < (words() - static_cast<int>(packed)) * tile_rows(); at += threads) {
      const int word = at & (tile_rows() - 1);
      const int inner = layout == ScaleLayout::kTiled128x4 ? (word & 3) * 32 + (word >> 2) : word;
      if (last_tile + inner < rows) continue;
      first[packed ? std::int64_t{at >> 2} * padded_rows() + word : at] = 0;
    }
  }

 private:
  [[nodiscard]] COMMD_HOST_DEVICE int tile_rows() const {
    if (layout == ScaleLayout::kLinear) return 1;
    if (layout == ScaleLayout::kPacked) return 4;
    return layout == ScaleLayout::kTiled8x4 ? 8 : 128;
  }
};

}  // namespace commd::quant
