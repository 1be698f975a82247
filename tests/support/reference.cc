#include "tests/support/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

namespace commd::testing {
namespace {

struct Format {
  int fraction_bits;
  int exponent_bits;

  explicit Format(DType dtype)
      : fraction_bits(dtype == DType::kFloat32 ? 23 : (dtype == DType::kFloat16 ? 10 : 7)),
        exponent_bits(dtype == DType::kFloat16 ? 5 : 8) {}

  [[nodiscard]] int min_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  [[nodiscard]] std::uint32_t infinity() const {
    return ((1U << exponent_bits) - 1) << fraction_bits;
  }
  [[nodiscard]] std::uint32_t sign() const { return 1U << (exponent_bits + fraction_bits); }

  [[nodiscard]] std::uint32_t encode(double number) const {
    if (std::isnan(number)) return sign() - 1;
    const std::uint32_t negative = std::signbit(number) ? sign() : 0;
    if (std::isinf(number)) return negative | infinity();
    const int exponent = std::max(std::ilogb(number), min_exponent());
    const auto steps = static_cast<std::uint64_t>(
        std::nearbyint(std::ldexp(std::abs(number), fraction_bits - exponent)));
    const std::uint64_t bits =
        (static_cast<std::uint64_t>(exponent - min_exponent()) << fraction_bits) + steps;
    return negative | static_cast<std::uint32_t>(std::min<std::uint64_t>(bits, infinity()));
  }

  [[nodiscard]] double decode(std::uint32_t bits) const {
    const std::uint32_t magnitude = bits & (sign() - 1);
    if (magnitude > infinity()) return std::numeric_limits<double>::quiet_NaN();
    const int above_subnormal = std::max(static_cast<int>(magnitude >> fraction_bits) - 1, 0);
    const double size = magnitude == infinity()
                            ? std::numeric_limits<double>::infinity()
                            : std::ldexp(magnitude - (above_subnormal << fraction_bits),
                                         min_exponent() + above_subnormal - fraction_bits);
    return (bits & sign()) != 0 ? -size : size;
  }
};

template <class Accept>
::testing::AssertionResult compare(const Numbers& actual, const Numbers& expected, Accept accept) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << actual.size() << " elements, not " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if ((std::isnan(actual[i]) && std::isnan(expected[i])) || accept(actual[i], expected[i]))
      continue;
    return ::testing::AssertionFailure()
           << "element " << i << " is " << actual[i] << ", not " << expected[i];
  }
  return ::testing::AssertionSuccess();
}

}  // namespace

Bytes encode(DType dtype, const Numbers& numbers) {
  const Format format(dtype);
  const auto width = static_cast<std::size_t>(element_bytes(dtype));
  Bytes bytes(numbers.size() * width);
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    const std::uint32_t bits = format.encode(numbers[i]);
    std::memcpy(&bytes[i * width], &bits, width);
  }
  return bytes;
}

Numbers decode(DType dtype, const Bytes& bytes) {
  const Format format(dtype);
  const auto width = static_cast<std::size_t>(element_bytes(dtype));
  Numbers numbers(bytes.size() / width);
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i * width], width);
    numbers[i] = format.decode(bits);
  }
  return numbers;
}

Numbers random_numbers(DType dtype, std::int64_t count, std::uint32_t seed) {
  std::mt19937 engine(seed);
  Numbers numbers(count);
  for (double& number : numbers) number = static_cast<std::int32_t>(engine()) * 0x1p-30;
  return decode(dtype, encode(dtype, numbers));
}

Numbers expected_sum(DType dtype, const std::vector<Numbers>& terms) {
  Numbers sum = terms.front();
  for (std::size_t term = 1; term < terms.size(); ++term) {
    for (std::size_t i = 0; i < sum.size(); ++i) {
      sum[i] = static_cast<float>(sum[i]) + static_cast<float>(terms[term][i]);
    }
  }
  return decode(dtype, encode(dtype, sum));
}

Numbers expected_norm(const Numbers& rows, const Numbers& weight, double eps) {
  const std::size_t hidden = weight.size();
  Numbers out(rows.size());
  for (std::size_t first = 0; first < rows.size(); first += hidden) {
    double squares = 0;
    for (std::size_t i = 0; i < hidden; ++i) squares += rows[first + i] * rows[first + i];
    const double rms = std::sqrt(squares / static_cast<double>(hidden) + eps);
    for (std::size_t i = 0; i < hidden; ++i) out[first + i] = rows[first + i] / rms * weight[i];
  }
  return out;
}

::testing::AssertionResult identical(const Numbers& actual, const Numbers& expected) {
  return compare(actual, expected,
                 [](double a, double b) { return a == b && std::signbit(a) == std::signbit(b); });
}

::testing::AssertionResult close(DType dtype, const Numbers& actual, const Numbers& expected) {
  const Format format(dtype);
  const double relative = std::ldexp(1, -format.fraction_bits - 1) + 1e-6;
  const double smallest = format.decode(1);
  return compare(actual, expected, [&](double a, double b) {
    return a == b || std::abs(a - b) <= relative * std::abs(b) + smallest;
  });
}

::testing::AssertionResult all_nan(const Numbers& actual) {
  if (actual.empty()) return ::testing::AssertionFailure() << "there are no elements";
  return identical(actual, Numbers(actual.size(), std::numeric_limits<double>::quiet_NaN()));
}

}  // namespace commd::testing
