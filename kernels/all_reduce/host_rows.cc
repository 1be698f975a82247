#include "kernels/all_reduce/host_rows.h"

#include <array>
#include <cmath>
#include <cstring>

#include "kernels/core/host_formats.h"
#include "kernels/quant/host.h"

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

/// Multiplies, and rounds to the format.
template <class Format>
[[gnu::always_inline]] inline void rescale(Block& block, float scale, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i)
    block[i] = Format::widen(Format::narrow(block[i] * scale));
}

/// Element i always goes to lane i % kLanes, so the result does not depend on the vector width.
template <class Format>
[[gnu::always_inline]] inline float inverse_rms(const std::byte* row, std::int64_t hidden,
                                                float eps) {
  constexpr std::int64_t kLanes = 64;
  std::array<float, kLanes> squares{};
  Block block;
  for (std::int64_t first = 0; first < hidden; first += kBlock) {
    const std::int64_t count = std::min(kBlock, hidden - first);
    load<Format>(block, row, first, count);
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
  return 1.0F / std::sqrt(squares[0] / static_cast<float>(hidden) + eps);
}

template <class Format, class WeightFormat>
[[gnu::always_inline]] inline void scale_row(const std::byte* row, float scale,
                                             const std::byte* weight, float bias,
                                             std::int64_t hidden, std::byte* out) {
  const auto* values = elements<Format>(row, 0);
  const auto* weights = elements<WeightFormat>(weight, 0);
  auto* results = elements<Format>(out, 0);
  for (std::int64_t i = 0; i < hidden; ++i) {
    results[i] =
        Format::narrow(Format::widen(values[i]) * scale * (bias + WeightFormat::widen(weights[i])));
  }
}

COMMD_VECTORISED void normalise(const AllReduceOp& op, const Norm& norm, const std::byte* row,
                                std::byte* out) {
  with_format(op.dtype, [&]<class Format>(Format) {
    const std::int64_t hidden = op.hidden;
    const float scale = inverse_rms<Format>(row, hidden, norm.eps);
    // Adding -0 changes no weight, not even a zero's sign.
    const float bias = op.weight_bias == 0 ? -0.0F : op.weight_bias;
    if (norm.weight == nullptr) {
      for (std::int64_t i = 0; i < hidden; ++i)
        *elements<Format>(out, i) =
            Format::narrow(Format::widen(*elements<Format>(row, i)) * scale);
    } else if (norm.weight_dtype == DType::kFloat32) {
      scale_row<Format, Float32>(row, scale, norm.weight, bias, hidden, out);
    } else {
      scale_row<Format, Format>(row, scale, norm.weight, bias, hidden, out);
    }
  });
}

COMMD_VECTORISED void add_residual(const AllReduceOp& op, const std::byte* row) {
  with_format(op.dtype, [&]<class Format>(Format) {
    Block block;
    Block residual;
    for (std::int64_t first = 0; first < op.hidden; first += kBlock) {
      const std::int64_t count = std::min(kBlock, op.hidden - first);
      load<Format>(block, row, first, count);
      if (op.scaled) rescale<Format>(block, op.input_scale, count);
      if (op.residual != nullptr) {
        load<Format>(residual, op.residual, first, count);
        if (op.scaled) rescale<Format>(residual, op.residual_scale, count);
        for (std::int64_t i = 0; i < count; ++i) block[i] += residual[i];
      }
      store<Format>(block, op.residual_out, first, count);
    }
  });
}

void quantise(const AllReduceOp& op, const std::byte* row) {
  const Quantiser& quantiser = op.quantiser;
  const NormQuantisation format = quantiser.format;
  const quant::ScaleGrid grid = quantiser.grid(op.hidden);
  const float factor = quantiser.factor == nullptr ? 1 : *elements<Float32>(quantiser.factor, 0);
  const int group = quantiser.has_groups() ? quantiser.group : static_cast<int>(op.hidden);
  const auto scales = [&] { return quantiser.scales + grid.row_offset(quantiser.first_row); };
  for (int first = 0; first < op.hidden; first += group) {
    const std::byte* values = row + first * element_bytes(op.dtype);
    std::byte* codes = quantiser.codes + quantiser.code_bytes(first);
    const std::uint32_t largest = quant::find_largest(op.dtype, values, group);
    if (format == NormQuantisation::kFp8Token) {
      const std::uint32_t stored = quant::row_scale(float_of(largest)).stored;
      quant::cast_quotients(op.dtype, values, group, float_of(stored), codes);
      std::memcpy(scales(), &stored, sizeof stored);
      continue;
    }
    const quant::Scale scale = quant::multiplied_scale(format, largest, factor);
    const bool narrowest = format == NormQuantisation::kNvFp4;
    quant::cast_values(narrowest ? Quantisation::kNvFp4 : Quantisation::kFp8Tensor, op.dtype,
                       values, group, scale.multiplier, codes);
    if (quantiser.has_groups()) grid.store(scales(), first / group, scale.stored);
  }
  if (quantiser.first_row + 1 == grid.rows) grid.pad_rows(quantiser.scales, 0, 1);
}

/// Up to kBlock values of one token.
template <class Format>
[[gnu::always_inline]] inline std::optional<BadRow> finalize_block(const Experts& experts,
                                                                   std::int64_t token,
                                                                   std::int64_t hidden,
                                                                   std::int64_t first,
                                                                   std::byte* out) {
  const std::int64_t count = std::min(kBlock, hidden - first);
  Block sum{};
  for (std::int64_t k = 0; k < experts.top_k; ++k) {
    const std::int64_t choice = experts.first_choice(token) + k * experts.choice_step();
    std::int64_t row = choice;
    if (experts.form == Experts::kMapped) {
      // Read once, since under daemon launch the worker can change it.
      const int named = load_sys(reinterpret_cast<const int*>(experts.row_map)[choice]);
      if (named == -1) continue;
      if (named < 0 || named >= experts.rows)
        return BadRow{experts.first_token + static_cast<int>(token), named};
      row = named;
    }
    float weight = 1;
    if (experts.weights != nullptr) {
      weight = experts.weight_dtype == DType::kFloat32
                   ? *elements<Float32>(experts.weights, choice)
                   : Format::widen(*elements<Format>(experts.weights, choice));
    }
    const auto* values = elements<Format>(experts.data, row * hidden + first);
    for (std::int64_t i = 0; i < count; ++i) sum[i] += Format::widen(values[i]) * weight;
  }
  rescale<Format>(sum, 1, count);
  rescale<Format>(sum, experts.scale, count);
  if (experts.shared != nullptr) add<Format>(sum, experts.shared, token * hidden + first, count);
  store<Format>(sum, out, token * hidden + first, count);
  return std::nullopt;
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

void finish_row(const AllReduceOp& op, const std::byte* sum, std::byte* scratch) {
  if (op.post_norm.applies) normalise(op, op.post_norm, sum, scratch);
  add_residual(op, op.post_norm.applies ? scratch : sum);
  if (!op.norm.applies) return;
  std::byte* normed = op.output == nullptr ? scratch : op.output;
  normalise(op, op.norm, op.residual_out, normed);
  if (op.quantiser.applies()) quantise(op, normed);
}

COMMD_VECTORISED std::optional<BadRow> finalize_rows(const Experts& experts, DType dtype,
                                                     std::int64_t tokens, std::int64_t hidden,
                                                     std::byte* out) {
  return with_format(dtype, [&]<class Format>(Format) -> std::optional<BadRow> {
    for (std::int64_t token = 0; token < tokens; ++token) {
      for (std::int64_t first = 0; first < hidden; first += kBlock) {
        if (const auto bad = finalize_block<Format>(experts, token, hidden, first, out)) return bad;
      }
    }
    return std::nullopt;
  });
}

}  // namespace commd::host
