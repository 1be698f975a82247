// Expected values, computed in double precision from the formats' definitions. None of this shares
// code with the kernels.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "commd/types.h"

namespace commd::testing {

using Bytes = std::vector<std::byte>;
using Numbers = std::vector<double>;

/// Rounds each number to `dtype`, to nearest even.
Bytes encode(DType dtype, const Numbers& numbers);
Numbers decode(DType dtype, const Bytes& bytes);

/// Values in (-2, 2) that `dtype` holds exactly.
Numbers random_numbers(DType dtype, std::int64_t count, std::uint32_t seed);

/// Adds in FP32, in order, and rounds once.
Numbers expected_sum(DType dtype, const std::vector<Numbers>& terms);

/// Not rounded.
Numbers expected_norm(const Numbers& rows, const Numbers& weight, double eps);

/// Equal in value and in the sign of zero, or both NaN.
::testing::AssertionResult identical(const Numbers& actual, const Numbers& expected);

/// Within the rounding of `dtype` plus a few FP32 steps.
::testing::AssertionResult close(DType dtype, const Numbers& actual, const Numbers& expected);

::testing::AssertionResult all_nan(const Numbers& actual);

}  // namespace commd::testing
