// In a call that is pushed, the first warp of a block is its control warp and the others move data.
//
// Only the control warp knows of deadlines and faults. The others poll until it stops them, so that
// their waits are a few instructions and call nothing, around which registers would be spilled.
// One that refuses the call only fails the gate, where the control warp finds that.
#pragma once

#include "kernels/moe/block.cuh"

namespace commd::gpu {

class DataWarps {
 public:
  /// How far they have come.
  enum Progress : std::uint8_t { kBusy, kRowsSent, kDone };

  /// Comes before the Collective's barrier.
  static __device__ void prepare() {
    if (threadIdx.x == kWarpSize) state() = {.verdict = kUndecided};
  }

  // For the control warp.

  /// kPull also if they have nothing more to do.
  static __device__ void decide(Transport transport) {
    __syncwarp();
    if (lane() == 0) store_release_in_block(state().verdict, static_cast<int>(transport));
  }

  static __device__ void stop() { store_sys(state().stopped, 1); }

  /// False if the call fails first, and then it has stopped them.
  static __device__ __forceinline__ bool await(MoeCollective& collective, Progress wanted) {
    // These polls are quick, so it asks about deadlines less often.
    constexpr int kPolls = 16;
    const auto has_come = [&] {
      bool has = false;
#pragma unroll 1
      for (int i = 0; i < kPolls && !has; ++i)
        has = __all_sync(kAllLanes, load_acquire_in_block(state().progress) >= wanted) != 0;
      return has;
    };
    if (collective.wait(has_come, Lanes::kAll)) return true;
    stop();
    return false;
  }

  // For the data warps.

  static __device__ bool is_stopped() { return load_sys(state().stopped) != 0; }

  /// For a warp. Polls until all its lanes are `ready()`, or it is_stopped().
  template <class Ready>
  static __device__ __forceinline__ void wait(Ready ready) {
#pragma unroll 1
    // NOLINTNEXTLINE(clang-diagnostic-bitwise-instead-of-logical): both loads are in flight at once
    while (__all_sync(kAllLanes, ready() | is_stopped()) == 0) {
    }
  }

  /// A barrier of them all. False for all if one is_stopped().
  static __device__ bool sync() {
    __syncwarp();
    return !barrier_or(is_stopped(), kDataWarps * kWarpSize);
  }

  /// The same, once the control warp has decided. Gives kPull if the call has failed.
  static __device__ __forceinline__ Transport sync_for_verdict() {
    if (warp() == kEnvoy) wait([] { return load_acquire_in_block(state().verdict) != kUndecided; });
    return sync() ? static_cast<Transport>(state().verdict) : Transport::kPull;
  }

  /// The same, which then tells the control warp.
  static __device__ void report(Progress progress) {
    if (sync() && threadIdx.x == kMoeThreads - 1)
      store_release_in_block(state().progress, progress);
  }

 private:
  static constexpr int kUndecided = -1;

  struct alignas(16) State {
    int verdict;
    int progress;
    int stopped;
  };

  static __device__ State& state() {
    __shared__ State block_state;
    return block_state;
  }
};

}  // namespace commd::gpu
