// The arithmetic of the host kernels, compiled for each x86-64 vector width.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/all_reduce/op.h"

namespace commd::host {

/// Adds `count` elements of each source in order, in FP32. `out` may be one of the sources.
void sum_elements(DType dtype, std::span<const std::byte* const> sources, std::int64_t count,
                  std::byte* out);

/// Applies the residual and the norm of `op` to its first row, whose sum is `sum`.
void normalise_row(const AllReduceOp& op, const std::byte* sum);

}  // namespace commd::host
