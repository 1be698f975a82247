// The instructions that CUDA C++ has no words for. tests/simt has a CPU version of each.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace commd::gpu {

inline constexpr int kWarpSize = 32;

struct alignas(16) Packet {
  std::uint32_t words[4];

  static __device__ Packet filled(std::uint32_t word) { return {{word, word, word, word}}; }
};

__device__ inline std::uint64_t now_ns() {
  std::uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ inline unsigned lane_id() {
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

/// An atomic add for lane 0 of a warp. The assembler would add 20 instructions to merge the adds of
/// all lanes, unless it takes their addresses to differ.
__device__ inline std::uint64_t fetch_add_alone(std::uint64_t& word, std::uint64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(&word) + lane_id(), value);
}

__device__ inline void store_release(std::uint32_t& word, std::uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(&word), "r"(value) : "memory");
}

__device__ inline std::uint32_t load_acquire(const std::uint32_t& word) {
  std::uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
  return value;
}

__device__ inline std::uint64_t load_acquire(const std::uint64_t& word) {
  std::uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  return value;
}

// For a word of shared memory, between the warps of a block.

__device__ inline void store_release_in_block(int& word, int value) {
  asm volatile("st.release.cta.shared.s32 [%0], %1;" ::"r"(
                   static_cast<unsigned>(__cvta_generic_to_shared(&word))),
               "r"(value)
               : "memory");
}

__device__ inline int load_acquire_in_block(const int& word) {
  int value;
  asm volatile("ld.acquire.cta.shared.s32 %0, [%1];"
               : "=r"(value)
               : "r"(static_cast<unsigned>(__cvta_generic_to_shared(&word)))
               : "memory");
  return value;
}

/// Follows relaxed loads of `word`, and acquires what the last of them saw.
__device__ inline void acquire_after_polling([[maybe_unused]] const std::uint64_t& word) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
  asm volatile("fence.acquire.sys;" ::: "memory");
#else
  load_acquire(word);
#endif
}

/// Makes the relaxed stores that follow it releases. It is lighter than fence_system().
__device__ inline void fence_release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

__device__ inline void fence_release_on_device() {
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

__device__ inline void send(Packet* address, const Packet& packet) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address),
               "r"(packet.words[0]), "r"(packet.words[1]), "r"(packet.words[2]),
               "r"(packet.words[3]));
}

/// A multicast address is an alias of memory that was last erased through another. This must stand
/// between that erasure and send_to_all(), in any thread that orders the two. So does a kernel's
/// end.
__device__ inline void fence_aliases() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.alias;" ::: "memory");
#endif
}

/// `address` is a multicast one; see fence_aliases().
/// Code for GPUs before sm_90 stores nothing, which the check of a multicast finds.
__device__ inline void send_to_all([[maybe_unused]] Packet* address,
                                   [[maybe_unused]] const Packet& packet) {
#if __CUDA_ARCH__ >= 900
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address),
               "r"(packet.words[0]), "r"(packet.words[1]), "r"(packet.words[2]),
               "r"(packet.words[3]));
#endif
}

__device__ inline Packet peek(const Packet* address) {
  Packet packet;
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(packet.words[0]), "=r"(packet.words[1]), "=r"(packet.words[2]),
                 "=r"(packet.words[3])
               : "l"(address));
  return packet;
}

/// Two words, each read whole. `words` are aligned to 16 bytes.
__device__ inline void peek_pair(const std::uint64_t* words, std::uint64_t* seen) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(seen[0]), "=l"(seen[1])
               : "l"(words)
               : "memory");
}

/// An address in global memory that is kept in registers, and not worked out again at every use.
template <class T>
__device__ T* pinned(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

/// Keeps work on `packet` from being hoisted above this point, where it would hold registers.
__device__ inline void pin(Packet& packet) {
#pragma unroll
  for (std::uint32_t& word : packet.words) asm volatile("" : "+r"(word));
}

/// Starts to bring 128 bytes into L2.
__device__ inline void prefetch_line(const std::byte* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Stores that L2 evicts first.

__device__ inline void store_streaming(Packet* to, const Packet& value) {
  asm("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.words[0]),
      "r"(value.words[1]), "r"(value.words[2]), "r"(value.words[3])
      : "memory");
}

__device__ inline void store_streaming(std::byte* to, std::uint32_t word) {
  asm("st.global.cs.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

__device__ inline void store_streaming(std::byte* to, std::uint32_t low, std::uint32_t high) {
  asm("st.global.cs.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(low), "r"(high) : "memory");
}

/// A block barrier to which warps may come from different places. True if any thread votes so.
__device__ inline bool barrier_or(bool vote) {
  int any = static_cast<int>(vote);
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %0, 0; barrier.red.or.pred p, 0, p; selp.s32 %0, 1, 0, p; }"
      : "+r"(any)::"memory");
  return any != 0;
}

/// Likewise, for only `threads` threads of the block, in whole warps.
__device__ inline bool barrier_or(bool vote, int threads) {
  int any = static_cast<int>(vote);
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %0, 0; barrier.red.or.pred p, 1, %1, p; selp.s32 %0, 1, 0, "
      "p; }"
      : "+r"(any)
      : "r"(threads)
      : "memory");
  return any != 0;
}

/// The same without a vote.
__device__ inline void barrier_of(int threads) {
  asm volatile("barrier.sync 1, %0;" ::"r"(threads) : "memory");
}

/// A kernel that is launched early may read nothing before this.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may start once every block has called this or exited.
__device__ inline void release_later_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace commd::gpu
