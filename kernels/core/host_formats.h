// Number formats on the CPU. The conversions have no branches, so loops over them vectorise.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "commd/types.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define COMMD_VECTORISED [[gnu::flatten, gnu::target_clones("arch=x86-64-v4", "avx2", "default")]]
#else
#define COMMD_VECTORISED
#endif

namespace commd::host {

inline constexpr std::uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr std::uint32_t kInfinityBits = 0x7F800000;
inline constexpr std::uint32_t kNan16 = 0x7FFF;

/// Sums must not depend on a caller that flushes subnormals to zero.
class DefaultArithmetic {
#ifdef __x86_64__
 public:
  DefaultArithmetic() { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultArithmetic() { _mm_setcsr(saved_); }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

struct Float32 {
  using Bits = float;
  static float widen(Bits value) { return value; }
  static Bits narrow(float value) { return value; }
};

struct BFloat16 {
  using Bits = std::uint16_t;
  static float widen(Bits value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }
  static Bits narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return static_cast<Bits>((bits & kMagnitudeMask) > kInfinityBits ? kNan16 : nearest_even);
  }
};

struct Float16 {
  using Bits = std::uint16_t;
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static float widen(Bits value) {
    const std::uint32_t magnitude = value & 0x7FFFU;
    const auto subnormal =
        std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    const std::uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 2 * kRebias : kRebias);
    return std::bit_cast<float>(((value & 0x8000U) << 16) |
                                (magnitude < 0x400 ? subnormal : normal));
  }

  static Bits narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & kMagnitudeMask;
    // The unit in the last place of 0.5 is the subnormal step, so adding it does the rounding.
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
        std::bit_cast<std::uint32_t>(0.5F);
    const std::uint32_t normal =
        std::min((magnitude - kRebias + 0xFFF + ((magnitude >> 13) & 1)) >> 13, 0x7C00U);
    const std::uint32_t number =
        ((bits >> 16) & 0x8000) | (magnitude < 0x38800000 ? subnormal : normal);
    return static_cast<Bits>(magnitude > kInfinityBits ? kNan16 : number);
  }
};

/// Calls `visit` with the format of `dtype`.
template <class Visit>
[[gnu::always_inline]] inline auto with_format(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  return visit(Float32{});
}

}  // namespace commd::host
