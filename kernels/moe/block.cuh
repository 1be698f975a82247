// What every block of an MoE kernel has: its arguments, its warps and its shared memory.
#pragma once

#include <cstdint>

#include "kernels/core/bytes.cuh"
#include "kernels/core/collective.cuh"
#include "kernels/moe/sources.h"

namespace commd::gpu {

inline constexpr int kMoeThreads = kMoeWarps * kWarpSize;
/// The last warp. It speaks for the block to its peers, and moves no rows.
inline constexpr int kEnvoy = kMoeWarps - 1;
inline constexpr unsigned kAllLanes = ~0U;

using MoeCollective = BasicCollective<true>;

struct MoeArgs {
  CollectiveArgs collective;
  MoeOp op;
  MoePlan plan;
  PeerArenas arenas;
  Half half;
};

__device__ inline int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
__device__ inline int block() { return static_cast<int>(blockIdx.x); }

__device__ inline MoeSlot& slot_of(const MoeCollective& collective, int owner) {
  return reinterpret_cast<MoeSlot&>(collective.slot(owner));
}

/// How many of `lanes` are below this one.
__device__ inline int place_among(unsigned lanes) { return __popc(lanes & ((1U << lane()) - 1)); }

/// The highest of `bits`, which are not none.
__device__ inline int last_of(unsigned bits) {
  return kWarpSize - 1 - __clz(static_cast<int>(bits));
}

/// The sum of `value` over this lane and those below it.
__device__ inline int sum_up_to_lane(int value) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, step);
    if (lane() >= step) value += below;
  }
  return value;
}

/// Whether this is the first lane with its `key`. All lanes ask together.
__device__ inline bool is_first_with(int key) {
  return place_among(__match_any_sync(kAllLanes, key)) == 0;
}

/// An acquire and a barrier order this after the peer's stores. The row will soon be dead,
/// so L2 may drop it first.
__device__ inline Packet load_staged(const std::byte* address) {
  return Streamed::load<void>(address, 0, 0);
}

/// Neither number is negative, which makes this one instruction.
__device__ inline std::byte* in_row(std::byte* rows, unsigned row, unsigned row_bytes) {
  return rows + std::uint64_t{row} * row_bytes;
}

/// A lane's packets of a piece of a row, a sweep apart.
struct Piece {
  Packet packets[kPieceSweeps];
};

/// `start` is the lane's first byte in `row`, which has `bytes`. Those past its end are zero.
template <class Rows>
__device__ __forceinline__ Piece load_piece(const std::byte* row, int start, int bytes) {
  Piece piece;
#pragma unroll
  for (int i = 0; i < kPieceSweeps; ++i)
    piece.packets[i] = Rows::load(row + static_cast<unsigned>(start) + i * kSweepBytes,
                                  bytes - start - i * kSweepBytes);
  return piece;
}

template <class Rows>
__device__ __forceinline__ Piece load_input_piece(const MoeOp& op, const MoePlan& plan, int row,
                                                  int start) {
  return load_piece<Rows>(in_row(op.at[MoeOp::kInput], row, plan.input_bytes), start,
                          plan.input_bytes);
}

/// What a block knows of the handle that its call was given.
class OldHandle {
 public:
  /// Comes before the Collective's barrier.
  template <bool kCombines>
  static __device__ void prepare(const MoeArgs& args) {
    if (warp() != kMoeWarps / 2) return;
    unsigned tokens = 0;
    if (kCombines && lane() < args.op.world_size)
      tokens = load_sys(args.op.as<HandleHead>(MoeOp::kOldHandle)->rank_tokens[lane()]);
    const GivenHandle handle = GivenHandle::read(args.op, args.plan);
    if (kCombines) {
      tokens = min(tokens, static_cast<unsigned>(args.op.max_tokens));
      state().tokens[lane()] = static_cast<int>(tokens);
      tokens = __reduce_max_sync(kAllLanes, tokens);
    }
    if (lane() != 0) return;
    state().stamp = handle.stamp;
    state().members = handle.members;
    state().most_tokens = static_cast<int>(tokens);
  }

  static __device__ std::uint32_t stamp() { return state().stamp; }
  /// For a combine: how many tokens `peer` dispatched.
  static __device__ int tokens(int peer) { return state().tokens[peer]; }
  static __device__ int most_tokens() { return state().most_tokens; }
  static __device__ GivenHandle given() { return {state().stamp, state().members}; }

 private:
  struct State {
    std::uint32_t stamp;
    RankSet members;
    int most_tokens;
    int tokens[kWarpSize];
  };

  static __device__ State& state() {
    __shared__ State block_state;
    return block_state;
  }
};

/// The greatest of each rank's `count(rank)`. All lanes ask together.
template <class Count>
__device__ int most_of(int world_size, Count count) {
  return __reduce_max_sync(kAllLanes, lane() < world_size ? count(lane()) : 0);
}

inline constexpr int kScratchBytes = 89 * kKiB / 2;

__device__ inline std::byte* scratch_bytes() {
  __shared__ Packet packets[kScratchBytes / kPacketBytes];
  return reinterpret_cast<std::byte*>(packets);
}

/// A call uses one transport at a time, so all keep their state in the same shared memory.
template <class State>
__device__ State& scratch() {
  static_assert(sizeof(State) <= kScratchBytes);
  return *reinterpret_cast<State*>(scratch_bytes());
}

}  // namespace commd::gpu
