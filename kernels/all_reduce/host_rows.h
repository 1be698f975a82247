// The arithmetic of the host kernels, compiled for each x86-64 vector width.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "kernels/all_reduce/op.h"

namespace commd::host {

/// Adds `count` elements of each source in order, in FP32. `out` may be one of the sources.
void sum_elements(DType dtype, std::span<const std::byte* const> sources, std::int64_t count,
                  std::byte* out);

/// Applies all that follows the sum in `op` to its first token, whose sum is `sum`. `scratch` has
/// room for a row.
void finish_row(const AllReduceOp& op, const std::byte* sum, std::byte* scratch);

/// An entry of a row map that names no row.
struct BadRow {
  int token;
  int row;
};

/// Writes the input that `experts` make for `tokens` tokens, unless there is a bad row.
std::optional<BadRow> finalize_rows(const Experts& experts, DType dtype, std::int64_t tokens,
                                    std::int64_t hidden, std::byte* out);

}  // namespace commd::host
