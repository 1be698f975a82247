// Sixteen bytes of a row, and how they travel between ranks.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/core/ptx.cuh"

namespace commd::gpu {

/// What a slot holds where nothing has arrived. It is NaN in every dtype, so a sender can swap it
/// for another NaN, and every other value, -0 included, travels as it is. Each word shows its own
/// arrival, so data needs no flag and no fence.
inline constexpr std::uint32_t kEmptyWord = 0xFFFFFFFF;
inline constexpr std::uint32_t kNanWord = 0x7FFFFFFF;

__device__ inline Packet sendable(Packet packet) {
#pragma unroll
  for (std::uint32_t& word : packet.words) word = word == kEmptyWord ? kNanWord : word;
  return packet;
}

__device__ inline bool has_arrived(const Packet& packet) {
  return max(max(packet.words[0], packet.words[1]), max(packet.words[2], packet.words[3])) !=
         kEmptyWord;
}

__device__ inline void erase(Packet* address) { send(address, Packet::filled(kEmptyWord)); }

// Number formats. `add` on two words rounds once to the format. That equals an FP32 sum rounded to
// it, because FP32 has more than twice the precision of either 16-bit format.

struct Float32 {
  using Bits = std::uint32_t;
  static constexpr int kPerWord = 1;
  static constexpr std::uint32_t kNegativeZero = 0x80000000;

  static __device__ void widen(std::uint32_t word, float* out) { out[0] = __uint_as_float(word); }
  static __device__ std::uint32_t narrow(const float* in) { return __float_as_uint(in[0]); }
  static __device__ std::uint32_t add(std::uint32_t a, std::uint32_t b) {
    return __float_as_uint(__fadd_rn(__uint_as_float(a), __uint_as_float(b)));
  }
};

template <class Pair>
struct Format16 {
  using Bits = std::uint16_t;
  static constexpr int kPerWord = 2;
  static constexpr std::uint32_t kNegativeZero = 0x80008000;

  static __device__ Pair pair(std::uint32_t word) { return reinterpret_cast<const Pair&>(word); }
  static __device__ std::uint32_t word(const Pair& pair) {
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
  static __device__ std::uint32_t add(std::uint32_t a, std::uint32_t b) {
    return word(__hadd2_rn(pair(a), pair(b)));
  }
};

struct BFloat16 : Format16<__nv_bfloat162> {
  static __device__ void widen(std::uint32_t word, float* out) {
    out[0] = __uint_as_float(word << 16);
    out[1] = __uint_as_float(word & 0xFFFF0000);
  }
  static __device__ std::uint32_t narrow(const float* in) {
    return word(__floats2bfloat162_rn(in[0], in[1]));
  }
};

struct Float16 : Format16<__half2> {
  static __device__ void widen(std::uint32_t word, float* out) {
    out[0] = __low2float(pair(word));
    out[1] = __high2float(pair(word));
  }
  static __device__ std::uint32_t narrow(const float* in) {
    return word(__floats2half2_rn(in[0], in[1]));
  }
};

/// A packet's elements in FP32.
template <class Format>
struct Values {
  static constexpr int kCount = 4 * Format::kPerWord;
  float at[kCount];

  static __device__ Values of(const Packet& packet) {
    Values values;
#pragma unroll
    for (int i = 0; i < 4; ++i) Format::widen(packet.words[i], values.at + i * Format::kPerWord);
    return values;
  }

  /// The identity of addition: unlike +0, it keeps the sign of a sum of negative zeros.
  static __device__ Values negative_zero() { return of(Packet::filled(Format::kNegativeZero)); }

  __device__ void add(const Packet& packet) {
    const Values other = of(packet);
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = __fadd_rn(at[i], other.at[i]);
  }

  /// Rounds the product and then the sum, as the host does.
  __device__ void add(const Packet& packet, float weight) {
    const Values other = of(packet);
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = __fadd_rn(at[i], __fmul_rn(weight, other.at[i]));
  }

  [[nodiscard]] __device__ Packet rounded() const {
    Packet packet;
#pragma unroll
    for (int i = 0; i < 4; ++i) packet.words[i] = Format::narrow(at + i * Format::kPerWord);
    return packet;
  }
};

// Arithmetic on packets, rounded once.

template <class Format>
__device__ Packet added(Packet packet, const Packet& other) {
#pragma unroll
  for (int i = 0; i < 4; ++i) packet.words[i] = Format::add(packet.words[i], other.words[i]);
  return packet;
}

template <class Format>
__device__ Packet scaled(const Packet& packet, float scale) {
  auto values = Values<Format>::of(packet);
#pragma unroll
  for (float& value : values.at) value = __fmul_rn(value, scale);
  return values.rounded();
}

}  // namespace commd::gpu
