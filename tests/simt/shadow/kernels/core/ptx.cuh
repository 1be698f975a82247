// Takes the place of kernels/core/ptx.cuh on the CPU.
#pragma once

#include <chrono>

#include "tests/simt/intrinsics.h"

namespace commd::gpu {

inline constexpr int kWarpSize = 32;

struct alignas(16) Packet {
  std::uint32_t words[4];

  static Packet filled(std::uint32_t word) { return {{word, word, word, word}}; }
};

inline std::uint64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline unsigned lane_id() { return threadIdx.x % kWarpSize; }

inline std::uint64_t fetch_add_alone(std::uint64_t& word, std::uint64_t value) {
  return fetch_add(word, value);
}

auto load_acquire(const auto& word) { return load_sys(word); }
inline void store_release_in_block(int& word, int value) { word = value; }
inline int load_acquire_in_block(const int& word) { return load_sys(word); }
inline void acquire_after_polling(const std::uint64_t& /*word*/) {}
inline void fence_release() { fence_system(); }
inline void fence_release_on_device() { __threadfence(); }

inline void send(Packet* address, const Packet& packet) {
  for (int i = 0; i < 4; ++i) store_sys(address->words[i], packet.words[i]);
}

inline Packet peek(const Packet* address) {
  simt::yield();
  Packet packet{};
  for (int i = 0; i < 4; ++i) packet.words[i] = strong_load(address->words[i]);
  return packet;
}

inline void peek_pair(const std::uint64_t* words, std::uint64_t* seen) {
  for (int i = 0; i < 2; ++i) seen[i] = load_sys(words[i]);
}

auto* pinned(auto* address) { return address; }

inline void store_streaming(Packet* to, const Packet& value) { send(to, value); }
inline void store_streaming(std::byte* to, std::uint32_t word) { simt::store(to, word, 4); }
inline void store_streaming(std::byte* to, std::uint32_t low, std::uint32_t high) {
  store_streaming(to, low);
  store_streaming(to + 4, high);
}

inline bool barrier_or(bool vote) { return simt::barrier(vote); }
inline bool barrier_or(bool vote, int threads) { return simt::barrier(vote, threads); }
void barrier_of(int threads);  // No MoE kernel has one.
inline void wait_for_earlier_kernels() {}
inline void release_later_kernels() {}

}  // namespace commd::gpu
