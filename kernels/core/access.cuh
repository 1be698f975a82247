// Reading and writing the caller's rows a packet at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/packet.cuh"

namespace commd::gpu {

/// For rows that start on a packet boundary and hold whole packets.
struct Aligned {
  using Reused = Aligned;

  template <class Format>
  static __device__ Packet load(const std::byte* row, int packet, int /*elements*/) {
    const uint4 words = reinterpret_cast<const uint4*>(row)[packet];
    return {{words.x, words.y, words.z, words.w}};
  }

  template <class Format>
  static __device__ void store(std::byte* row, int packet, int /*elements*/, const Packet& value) {
    reinterpret_cast<uint4*>(row)[packet] = {value.words[0], value.words[1], value.words[2],
                                             value.words[3]};
  }

  // For what a packet narrows to.
  static __device__ void store_part(std::byte* to, std::uint32_t word) {
    *reinterpret_cast<std::uint32_t*>(to) = word;
  }
  static __device__ void store_part(std::byte* to, std::uint32_t low, std::uint32_t high) {
    *reinterpret_cast<uint2*>(to) = {low, high};
  }
};

/// Like Aligned, for tensors that pass through once. L2 evicts these first, and so keeps the slots.
struct Streamed {
  using Reused = Aligned;

  template <class Format>
  static __device__ Packet load(const std::byte* row, int packet, int /*elements*/) {
    const uint4 words = __ldcs(reinterpret_cast<const uint4*>(row) + packet);
    return {{words.x, words.y, words.z, words.w}};
  }

  template <class Format>
  static __device__ void store(std::byte* row, int packet, int /*elements*/, const Packet& value) {
    store_streaming(reinterpret_cast<Packet*>(row) + packet, value);
  }

  static __device__ void store_part(std::byte* to, std::uint32_t word) {
    store_streaming(to, word);
  }
  static __device__ void store_part(std::byte* to, std::uint32_t low, std::uint32_t high) {
    store_streaming(to, low, high);
  }
};

/// Like Streamed, where the input is read a second time and so must stay in L2 until then.
struct StreamedTwice : Streamed {};

/// For any row. Elements past its end read as zero and are not written.
struct Ragged {
  using Reused = Ragged;

  template <class Format>
  static __device__ Packet load(const std::byte* row, int packet, int elements) {
    const int first = packet * Values<Format>::kCount;
    const auto* source = reinterpret_cast<const Format::Bits*>(row) + first;
    Packet value{};
#pragma unroll
    for (int i = 0; i < Values<Format>::kCount; ++i) {
      const std::uint32_t bits = first + i < elements ? source[i] : 0;
      value.words[i / Format::kPerWord] |= bits << (16 * (i % Format::kPerWord));
    }
    return value;
  }

  template <class Format>
  static __device__ void store(std::byte* row, int packet, int elements, const Packet& value) {
    const int first = packet * Values<Format>::kCount;
    auto* target = reinterpret_cast<Format::Bits*>(row) + first;
#pragma unroll
    for (int i = 0; i < Values<Format>::kCount; ++i) {
      const std::uint32_t bits = value.words[i / Format::kPerWord] >> (16 * (i % Format::kPerWord));
      if (first + i < elements) target[i] = static_cast<Format::Bits>(bits);
    }
  }
};

/// Like Ragged, for kernels that touch rows in too many places to inline it.
struct Outlined {
  using Reused = Outlined;

  template <class Format>
  static __device__ __noinline__ Packet load(const std::byte* row, int packet, int elements) {
    return is_aligned<Format>(row, packet, elements) ? Aligned::load<Format>(row, packet, elements)
                                                     : Ragged::load<Format>(row, packet, elements);
  }

  template <class Format>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): a reference would put it on the stack
  static __device__ __noinline__ void store(std::byte* row, int packet, int elements,
                                            Packet value) {
    is_aligned<Format>(row, packet, elements) ? Aligned::store<Format>(row, packet, elements, value)
                                              : Ragged::store<Format>(row, packet, elements, value);
  }

 private:
  template <class Format>
  static __device__ bool is_aligned(const std::byte* row, int packet, int elements) {
    return reinterpret_cast<std::uintptr_t>(row) % sizeof(Packet) == 0 &&
           (packet + 1) * Values<Format>::kCount <= elements;
  }
};

}  // namespace commd::gpu
