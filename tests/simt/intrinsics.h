// What nvcc gives a kernel, for a C++ compiler. It comes before any of the kernel's headers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <climits>
#include <cstring>
#include <functional>
#include <numeric>

#include "tests/simt/block.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): they are CUDA's

#undef __shared__
#undef __noinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__ static thread_local
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx (uint3{static_cast<unsigned>(commd::simt::thread_index())})
#define blockIdx (uint3{static_cast<unsigned>(commd::simt::block_index())})
#define blockDim (dim3{})
#define gridDim (dim3(commd::simt::grid_blocks()))

using std::max;
using std::min;

inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return max(a & 0xFFFF, b & 0xFFFF) | max(a & 0xFFFF0000, b & 0xFFFF0000);
}

template <class T>
T __ldcg(const T* address) {
  commd::simt::yield();
  return *address;
}
#define __ldcs __ldcg

template <class T>
T atomicAdd(T* word, std::type_identity_t<T> value) {
  return std::atomic_ref(*word).fetch_add(value);
}
template <class T>
T atomicExch(T* word, std::type_identity_t<T> value) {
  return std::atomic_ref(*word).exchange(value);
}
// Only on shared memory.
inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }
inline void atomicMax(unsigned* word, unsigned value) { *word = max(*word, value); }

inline void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __nanosleep(unsigned /*nanoseconds*/) { commd::simt::yield(); }
inline void __syncthreads() { commd::simt::barrier(false); }
inline void __syncwarp() { commd::simt::gather("sync", 0); }

/// Lanes run apart, so each is the only one that is active.
inline unsigned __activemask() { return 1U << threadIdx.x % 32; }

template <class T>
T __shfl_sync(unsigned /*lanes*/, T value, unsigned from) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, &commd::simt::gather("shuffle", bits).at(from % 32), sizeof value);
  return value;
}
template <class T>
T __shfl_up_sync(unsigned lanes, T value, unsigned step) {
  return __shfl_sync(lanes, value, threadIdx.x - (threadIdx.x % 32 < step ? 0 : step));
}
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, unsigned bits) {
  return __shfl_sync(lanes, value, threadIdx.x ^ bits);
}

inline unsigned lanes_with(const std::array<std::uint64_t, 32>& values, std::uint64_t value) {
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= values[lane] == value ? 1U << lane : 0;
  return lanes;
}
inline unsigned __match_any_sync(unsigned /*lanes*/, int key) {
  return lanes_with(commd::simt::gather("match", key), key);
}
inline unsigned __ballot_sync(unsigned lanes, bool vote) {
  if (lanes == __activemask()) return vote ? lanes : 0;
  return lanes_with(commd::simt::gather("vote", vote ? 1 : 0), 1);
}
inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote) != 0; }
inline bool __all_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote) == lanes; }

template <class T, class Fold>
T reduce_lanes(T value, Fold fold) {
  const auto& values = commd::simt::gather("reduce", value);
  auto result = static_cast<T>(values[0]);
  for (int lane = 1; lane < 32; ++lane) result = fold(result, static_cast<T>(values[lane]));
  return result;
}
auto __reduce_add_sync(unsigned /*lanes*/, auto value) { return reduce_lanes(value, std::plus()); }
auto __reduce_or_sync(unsigned /*lanes*/, auto value) { return reduce_lanes(value, std::bit_or()); }
auto __reduce_and_sync(unsigned /*lanes*/, auto value) {
  return reduce_lanes(value, std::bit_and());
}
auto __reduce_max_sync(unsigned /*lanes*/, auto value) {
  return reduce_lanes(value, std::ranges::max);
}

// commd's own accesses at system scope have CPU versions that are stronger than a GPU's.
#define load_sys strong_load
#define store_sys strong_store
#define store_before_loads strong_store_before_loads
#define fence_system no_fence
#include "kernels/base/portable.h"
#undef load_sys
#undef store_sys
#undef store_before_loads
#undef fence_system

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace commd {

template <class T>
T load_sys(const T& word) {
  simt::yield();
  return strong_load(word);
}

template <class T>
void store_sys(T& word, T value) {
  simt::store(&word, static_cast<std::uint64_t>(value), sizeof value);
}

inline void fence_system() {
  simt::fence();
  __threadfence();
}

template <class T>
void store_before_loads(T& word, T value) {
  store_sys(word, value);
  fence_system();
}

}  // namespace commd
