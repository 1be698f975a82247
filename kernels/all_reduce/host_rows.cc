#include "kernels/all_reduce/host_rows.h"

#include <array>
#include <cmath>
#include <cstring>

#include "kernels/core/host_formats.h"

namespace commd::host {
namespace {

// A helper that is not inlined would be compiled for the baseline vector width only.

/// Work goes through a block on the stack, which stays in L1 and lets outputs alias inputs.
constexpr std::int64_t kBlock = 512;
using Block = std::array<float, kBlock>;

template <class Format, class Byte>
auto* elements(Byte* data, std::int64_t first) {
  using Bits =
      std::conditional_t<std::is_const_v<Byte>, const typename Format::Bits, typename Format::Bits>;
  return reinterpret_cast<Bits*>(data) + first;
}

template <class Format>
[[gnu::always_inline]] inline void load(Block& block, const std::byte* data, std::int64_t first,
                                        std::int64_t count) {
  const auto* source = elements<Format>(data, first);
  for (std::int64_t i = 0; i < count; ++i) block[i] = Format::widen(source[i]);
}

template <class Format>
[[gnu::always_inline]] inline void add(Block& block, const std::byte* data, std::int64_t first,
                                       std::int64_t count) {
  const auto* source = elements<Format>(data, first);
  for (std::int64_t i = 0; i < count; ++i) block[i] += Format::widen(source[i]);
}

template <class Format>
[[gnu::always_inline]] inline void store(const Block& block, std::byte* data, std::int64_t first,
                                         std::int64_t count) {
  auto* target = elements<Format>(data, first);
  for (std::int64_t i = 0; i < count; ++i) target[i] = Format::narrow(block[i]);
}

/// Element i always goes to lane i % kLanes, so the result does not depend on the vector width.
template <class Format>
[[gnu::always_inline]] inline float add_residual(const AllReduceOp& op, const std::byte* sum) {
  constexpr std::int64_t kLanes = 64;
  std::array<float, kLanes> squares{};
  Block block;
  for (std::int64_t first = 0; first < op.hidden; first += kBlock) {
    const std::int64_t count = std::min(kBlock, op.hidden - first);
    load<Format>(block, sum, first, count);
    if (op.residual != nullptr) add<Format>(block, op.residual, first, count);
    store<Format>(block, op.residual_out, first, count);
    load<Format>(block, op.residual_out, first, count);
    std::fill(block.begin() + count, block.begin() + round_up(count, kLanes), 0.0F);
    for (std::int64_t at = 0; at < count; at += kLanes) {
      for (std::int64_t lane = 0; lane < kLanes; ++lane) {
        squares[lane] += block[at + lane] * block[at + lane];
      }
    }
  }
  for (std::int64_t half = kLanes / 2; half > 0; half /= 2) {
    for (std::int64_t lane = 0; lane < half; ++lane) squares[lane] += squares[lane + half];
  }
  return squares[0];
}

template <class Format, class WeightFormat>
[[gnu::always_inline]] inline void scale_row(const AllReduceOp& op, float scale) {
  const auto* hidden = elements<Format>(op.residual_out, 0);
  const auto* weight = elements<WeightFormat>(op.weight, 0);
  auto* out = elements<Format>(op.output, 0);
  for (std::int64_t i = 0, count = op.hidden; i < count; ++i) {
    out[i] = Format::narrow(Format::widen(hidden[i]) * scale * WeightFormat::widen(weight[i]));
  }
}

}  // namespace

COMMD_VECTORISED void sum_elements(DType dtype, std::span<const std::byte* const> sources,
                                   std::int64_t count, std::byte* out) {
  with_format(dtype, [&]<class Format>(Format) {
    Block block;
    for (std::int64_t first = 0; first < count; first += kBlock) {
      const std::int64_t length = std::min(kBlock, count - first);
      load<Format>(block, sources.front(), first, length);
      for (const std::byte* source : sources.subspan(1)) add<Format>(block, source, first, length);
      store<Format>(block, out, first, length);
    }
  });
}

COMMD_VECTORISED void normalise_row(const AllReduceOp& op, const std::byte* sum) {
  with_format(op.dtype, [&]<class Format>(Format) {
    const float mean_square = add_residual<Format>(op, sum) / static_cast<float>(op.hidden);
    const float scale = 1.0F / std::sqrt(mean_square + op.eps);
    if (op.weight_dtype == DType::kFloat32) {
      scale_row<Format, Float32>(op, scale);
    } else {
      scale_row<Format, Format>(op, scale);
    }
  });
}

}  // namespace commd::host
