// Up to a packet's worth of bytes, at any address.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/base/portable.h"
#include "kernels/core/access.cuh"

namespace commd::gpu {

__device__ inline bool is_whole_packet(const std::byte* at, int count) {
  return count >= kPacketBytes && reinterpret_cast<std::uintptr_t>(at) % kPacketBytes == 0;
}

__device__ __noinline__ inline Packet load_odd_bytes(const std::byte* from, int count) {
  const auto address = reinterpret_cast<std::uintptr_t>(from);
  if ((address | count) % 4 == 0) return Ragged::load<Float32>(from, 0, count / 4);
  std::uint64_t halves[2] = {};
#pragma unroll 1
  for (int i = 0; i < min(count, 16); ++i) {
    const std::uint64_t byte = static_cast<std::uint64_t>(from[i]) << (8 * (i % 8));
    halves[0] |= i < 8 ? byte : 0;
    halves[1] |= i < 8 ? 0 : byte;
  }
  return {{static_cast<std::uint32_t>(halves[0]), static_cast<std::uint32_t>(halves[0] >> 32),
           static_cast<std::uint32_t>(halves[1]), static_cast<std::uint32_t>(halves[1] >> 32)}};
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): a reference would put it on the stack
__device__ __noinline__ inline void store_odd_bytes(std::byte* to, int count, Packet value) {
  const auto address = reinterpret_cast<std::uintptr_t>(to);
  if ((address | count) % 4 == 0) return Ragged::store<Float32>(to, 0, count / 4, value);
  const std::uint64_t low = value.words[0] | std::uint64_t{value.words[1]} << 32;
  const std::uint64_t high = value.words[2] | std::uint64_t{value.words[3]} << 32;
#pragma unroll 1
  for (int i = 0; i < min(count, 16); ++i)
    to[i] = static_cast<std::byte>((i < 8 ? low : high) >> (8 * (i % 8)));
}

/// Bytes past `count` read as zero.
template <class Access = Streamed>
__device__ Packet load_bytes(const std::byte* from, int count) {
  if (is_whole_packet(from, count)) return Access::template load<void>(from, 0, 0);
  return count > 0 ? load_odd_bytes(from, count) : Packet{};
}

/// Writes the first `count` bytes, or all if that is more.
__device__ inline void store_bytes(std::byte* to, int count, const Packet& value) {
  if (is_whole_packet(to, count)) return Streamed::store<void>(to, 0, 0, value);
  if (count > 0) store_odd_bytes(to, count, value);
}

/// The same for a `count` of at most 8.
__device__ inline void store_narrow(std::byte* to, int count, std::uint32_t low,
                                    std::uint32_t high) {
  const auto address = reinterpret_cast<std::uintptr_t>(to);
  if (count == 8 && address % 8 == 0) return Streamed::store_part(to, low, high);
  if (count == 4 && address % 4 == 0) return Streamed::store_part(to, low);
  if (count > 0) store_odd_bytes(to, count, {{low, high}});
}

/// For rows that start on a packet boundary and hold whole packets.
struct WholePackets {
  static __device__ Packet load(const std::byte* from, int count) {
    return count > 0 ? Streamed::load<void>(from, 0, 0) : Packet{};
  }
  static __device__ void store(std::byte* to, int count, const Packet& value) {
    if (count > 0) Streamed::store<void>(to, 0, 0, value);
  }

  // For `width` bytes, 4 or 8, where those lie whole and aligned too.
  static __device__ std::uint32_t load_word(const std::byte* from, int count) {
    return count > 0 ? __ldcs(reinterpret_cast<const std::uint32_t*>(from)) : 0;
  }
  static __device__ void store_part(std::byte* to, int count, int width, std::uint32_t low,
                                    std::uint32_t high = 0) {
    if (count > 0) width == 4 ? Streamed::store_part(to, low) : Streamed::store_part(to, low, high);
  }
};

struct AnyBytes {
  static __device__ Packet load(const std::byte* from, int count) {
    return load_bytes(from, count);
  }
  static __device__ void store(std::byte* to, int count, const Packet& value) {
    store_bytes(to, count, value);
  }
  static __device__ std::uint32_t load_word(const std::byte* from, int count) {
    return count > 0 ? load_odd_bytes(from, min(count, 4)).words[0] : 0;
  }
  static __device__ void store_part(std::byte* to, int count, int width, std::uint32_t low,
                                    std::uint32_t high = 0) {
    store_narrow(to, min(count, width), low, high);
  }
};

/// For `threads` threads together, of which this is number `thread`.
__device__ inline void fill_bytes(std::byte* to, std::int64_t count, std::uint8_t value,
                                  std::int64_t thread, std::int64_t threads) {
#pragma unroll 1
  for (std::int64_t at = thread * kPacketBytes; at < count; at += threads * kPacketBytes)
    store_bytes(to + at, static_cast<int>(lesser<std::int64_t>(count - at, kPacketBytes)),
                Packet::filled(value * 0x01010101U));
}

}  // namespace commd::gpu
