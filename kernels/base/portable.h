// What code shared by CUDA and host kernels needs in order to compile as both.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define COMMD_HOST_DEVICE __host__ __device__
#else
#define COMMD_HOST_DEVICE
#endif

#ifdef __CUDA_ARCH__
#define COMMD_NO_UNROLL _Pragma("unroll 1")
#else
#define COMMD_NO_UNROLL
#endif

namespace commd {

inline constexpr std::int64_t kKiB = 1024;
inline constexpr std::int64_t kMiB = 1024 * kKiB;
/// What a GPU thread loads or stores at once.
inline constexpr int kPacketBytes = 16;

template <class T>
COMMD_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
COMMD_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// Divides by multiplying, which a GPU does ten times sooner. It is exact while the dividend times
/// `value` is below 2^31.
struct Divisor {
  int value = 1;
  std::uint32_t reciprocal = (1U << 31) + 1;

  static Divisor of(int value) { return {value, (1U << 31) / (value > 0 ? value : 1) + 1}; }
  [[nodiscard]] COMMD_HOST_DEVICE int quotient(int dividend) const {
    return static_cast<int>(std::uint64_t{reciprocal} * static_cast<std::uint32_t>(dividend) >> 31);
  }
  [[nodiscard]] COMMD_HOST_DEVICE int remainder(int dividend) const {
    return dividend - quotient(dividend) * value;
  }
  [[nodiscard]] COMMD_HOST_DEVICE int ceiling(int dividend) const {
    return quotient(dividend + value - 1);
  }
};

template <class T>
COMMD_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
COMMD_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

COMMD_HOST_DEVICE inline std::uint32_t bits_of(float value) {
  std::uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

COMMD_HOST_DEVICE inline float float_of(std::uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Words that other processes and devices touch. On the GPU, volatile is a relaxed access at system
// scope; callers order it with fence_system(). The host's accesses are acquire and release anyway.

template <class T>
COMMD_HOST_DEVICE T load_sys(const T& word) {
#ifdef __CUDA_ARCH__
  return *static_cast<const volatile T*>(&word);
#else
  return __atomic_load_n(&word, __ATOMIC_ACQUIRE);
#endif
}

template <class T>
COMMD_HOST_DEVICE void store_sys(T& word, T value) {
#ifdef __CUDA_ARCH__
  *static_cast<volatile T*>(&word) = value;
#else
  __atomic_store_n(&word, value, __ATOMIC_RELEASE);
#endif
}

COMMD_HOST_DEVICE inline void fence_system() {
#ifdef __CUDA_ARCH__
  __threadfence_system();
#endif
}

/// Like store_sys(), and no later load_sys() passes it.
template <class T>
COMMD_HOST_DEVICE void store_before_loads(T& word, T value) {
#ifdef __CUDA_ARCH__
  store_sys(word, value);
  __threadfence_system();
#else
  __atomic_exchange_n(&word, value, __ATOMIC_SEQ_CST);
#endif
}

// Atomics on a word that only one device, or only CPUs, change.

#ifdef __CUDA_ARCH__
#define COMMD_FETCH(name, on_gpu)                                                          \
  __host__ __device__ inline std::uint64_t name(std::uint64_t& word, std::uint64_t bits) { \
    return on_gpu(reinterpret_cast<unsigned long long*>(&word), bits);                     \
  }
#else
#define COMMD_FETCH(name, on_gpu)                                                        \
  COMMD_HOST_DEVICE inline std::uint64_t name(std::uint64_t& word, std::uint64_t bits) { \
    return __atomic_##name(&word, bits, __ATOMIC_SEQ_CST);                               \
  }
#endif
COMMD_FETCH(fetch_add, atomicAdd)
COMMD_FETCH(fetch_and, atomicAnd)
COMMD_FETCH(fetch_or, atomicOr)
COMMD_FETCH(fetch_xor, atomicXor)
#undef COMMD_FETCH

COMMD_HOST_DEVICE inline bool compare_and_swap(std::uint64_t& word, std::uint64_t expected,
                                               std::uint64_t value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(reinterpret_cast<unsigned long long*>(&word), expected, value) == expected;
#else
  return __atomic_compare_exchange_n(&word, &expected, value, false, __ATOMIC_SEQ_CST,
                                     __ATOMIC_SEQ_CST);
#endif
}

}  // namespace commd
