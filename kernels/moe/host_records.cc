#include "kernels/moe/host_records.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/core/host_formats.h"
#include "kernels/moe/outputs.h"
#include "kernels/quant/host.h"

namespace commd::host {

void write_record(const MoeOp& op, const MoePlan& plan, std::int64_t token, std::uint32_t largest,
                  std::byte* record) {
  const bool quantises = quant::has_scales(op.quantisation);
  if (quantises) {
    quant::quantise_row(op.quantisation, op.dtype, op.at[MoeOp::kInput] + token * plan.input_bytes,
                        op.hidden, op.as<float>(MoeOp::kFactors), largest, record,
                        record + plan.plane_starts[1]);
  }
  for (int plane = quantises ? 2 : 0; plane < kMaxPlanes; ++plane) {
    const int bytes = plan.wire_bytes[plane];
    if (bytes > 0)
      std::memcpy(record + plan.plane_starts[plane], op.at[MoeOp::kInput + plane] + token * bytes,
                  bytes);
  }
}

void read_record(const MoeOp& op, const MoePlan& plan, const std::byte* record, int row,
                 float multiplier) {
  for (int plane = 0; plane < kMaxPlanes; ++plane) {
    const int bytes = plan.output_bytes[plane];
    if (bytes == 0) continue;
    const std::byte* from = record + plan.plane_starts[plane];
    std::byte* to = op.at[MoeOp::kOutput + plane] + std::int64_t{row} * bytes;
    if (plane == 0 && quant::is_by_expert(op.quantisation)) {
      quant::cast_values(op.quantisation, op.dtype, from, op.hidden, multiplier, to);
    } else if (plane == 1 && op.column_major_scales) {
      std::uint32_t* column = scale_column(op, plan, row);
      for (std::int64_t word = 0; word < bytes / 4; ++word)
        std::memcpy(column + word * plan.run_rows, from + 4 * word, 4);
    } else {
      std::memcpy(to, from, bytes);
    }
  }
}

COMMD_VECTORISED void sum_terms(DType dtype, std::span<const Term> terms, int count,
                                std::byte* out) {
  with_format(dtype, [&]<class Format>(Format) {
    constexpr int kBlock = 512;
    std::array<float, kBlock> sums;
    for (int first = 0; first < count; first += kBlock) {
      const int length = std::min(kBlock, count - first);
      sums.fill(terms.empty() ? 0.0F : -0.0F);
      for (const Term& term : terms) {
        const auto* values = reinterpret_cast<const Format::Bits*>(term.row) + first;
        for (int i = 0; i < length; ++i) sums[i] += term.weight * Format::widen(values[i]);
      }
      for (int i = 0; i < length; ++i)
        reinterpret_cast<Format::Bits*>(out)[first + i] = Format::narrow(sums[i]);
    }
  });
}

}  // namespace commd::host
