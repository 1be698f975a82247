// Which rows a streaming block takes.
//
// A channel is a set of rows, on which one block of each rank works with the others. The first
// blocks have a channel each, and wait for their peers for as long as that takes. The plan keeps
// them few enough to leave room for a late rank's other kernels, and for a second operation.
//
// Any further channels are drawn by ticket, by spare blocks and by those that have finished one.
// A spare block leaves unless it soon finds every rank running. All ranks draw in one order, so the
// earliest open channel has a block on every rank or is next in line, however few are resident.
#pragma once

#include "kernels/all_reduce/launch.cuh"

namespace commd::gpu {

/// The whole block makes each call, though its warps may do so from different places.
template <class ThreadTiles>
class Channels {
 public:
  __device__ Channels(const AllReduceArgs& args, ThreadTiles& share) : args_(args), share_(share) {}

  [[nodiscard]] __device__ bool is_spare() const { return blockIdx.x >= plan().fixed_channels; }

  /// Moves the share to the block's first channel. False if it gets none.
  __device__ __forceinline__ bool begin(const Collective& collective) const {
    if (!collective.ok() || !is_spare()) return collective.ok();
    if (are_peers_running()) return draw();
    if (Collective::thread() == 0) count(kDeclined);
    return false;
  }

  /// Calls `run()` on that channel, and on each further one. A role that loops by itself keeps what
  /// the compiler hoists for it out of the others' registers.
  template <class Run>
  __device__ __forceinline__ void for_each(const Collective& collective, Run run) const {
#pragma unroll 1
    do {
      run();
    } while (plan().fixed_channels < plan().block_rows && collective.ok() && draw());
  }

  /// For a block that has failed: its channel, and its part of any that nobody has drawn.
  template <class Epilogue>
  __device__ __forceinline__ void poison(const Epilogue& epilogue) const {
#pragma unroll 1
    for (auto next = static_cast<int>(blockIdx.x); threadIdx.x < plan().threads;
         next += plan().fixed_channels) {
      share_.for_rows([&](int row) { epilogue.poison(row); });
      if (next >= plan().block_rows) return;
      share_.move_to(next);
    }
  }

 private:
  static constexpr unsigned kDeclined = 1 << 16;

  [[nodiscard]] __device__ const Plan& plan() const { return args_.plan; }

  [[nodiscard]] __device__ bool are_peers_running() const {
    // Some tens of microseconds. The daemon's kernels are in no worker's way, and are launched in
    // turn.
    const int most_polls = args_.collective.completion.is_wanted() ? 512 : 64;
    const Group& group = args_.collective.group;
    const auto peer = static_cast<int>(Collective::thread());
    bool is_running = peer >= group.world_size || peer == group.rank;
    Signature signature{};
#pragma unroll 1
    for (int polls = 0; !is_running && polls < most_polls; ++polls)
      is_running = ArrivedHeaders{group, Collective::operation()}(peer, signature);
    __syncwarp();
    return !barrier_or(!is_running);
  }

  /// False once none is left.
  __device__ __forceinline__ bool draw() const {
    int& drawn = drawn_channel();
    if (Collective::thread() == 0)
      drawn = plan().fixed_channels + static_cast<int>(count(1) % kDeclined);
    __syncwarp();
    barrier_or(false);
    const int channel = __shfl_sync(~0U, drawn, 0);  // So that it is kept once for the warp.
    if (channel < plan().block_rows) share_.move_to(channel);
    return channel < plan().block_rows;
  }

  static __device__ int& drawn_channel() {
    __shared__ int channel;
    return channel;
  }

  /// Each further channel is drawn once, and each block declines or draws in vain once. The last of
  /// all those clears the count.
  __device__ unsigned count(unsigned event) const {
    std::uint32_t& tickets = args_.collective.group.gate->tickets;
    const unsigned before = atomicAdd(&tickets, event);
    const auto events = static_cast<unsigned>(2 * plan().block_rows - plan().fixed_channels);
    if (before % kDeclined + before / kDeclined + 1 == events) store_sys(tickets, 0U);
    return before;
  }

  const AllReduceArgs& args_;
  ThreadTiles& share_;
};

}  // namespace commd::gpu
