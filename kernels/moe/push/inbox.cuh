// Pieces that show their own arrival, so that they need no fence and no flag.
//
// An inbox is full of empty words, as an all-reduce's slot is. But a dispatch carries any bits, and
// must not change them. So a warp whose piece has a word that looks empty also releases a flag, at
// which the receiver looks if its wait lasts.
#pragma once

#include "kernels/moe/push/notices.cuh"

namespace commd::gpu {

/// Pieces are dealt to the warps before the envoy, from the last: the first have words to poll.
/// One token's go to different blocks.
__device__ inline int first_item(const MoePlan& plan) {
  return warp() == kEnvoy ? INT32_MAX : (kEnvoy - 1 - warp()) * plan.blocks.value + block();
}
__device__ inline int item_step(const MoePlan& plan) { return kEnvoy * plan.blocks.value; }

/// Which packets of a Piece hold any of a row's `bytes`, a bit each.
__device__ inline unsigned packets_in_row(int start, int bytes) {
  return (1U << min(max(ceil_div(bytes - start, kSweepBytes), 0), kPieceSweeps)) - 1;
}

class Inbox {
 public:
  __device__ Inbox(const MoeArgs& args, const Notices& notices)
      : plan_(args.plan), notices_(notices) {}

  /// Where piece `piece` of a token of `source` goes, in any rank's inbox.
  [[nodiscard]] __device__ int place(int source, int token, int piece) const {
    return source * plan_.push.inbox_pieces + token * plan_.push.pieces.value + piece;
  }

  /// For a warp. Sends the packets that are `used` to each of `peers`.
  __device__ __forceinline__ void send(RankSet peers, int place, const Piece& piece,
                                       unsigned used) const {
    bool looks_empty = false;
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i)
      looks_empty |= includes(used, i) && !has_arrived(piece.packets[i]);
    store(peers, place, piece, used);
    if (__any_sync(kAllLanes, looks_empty) == 0) return;
    __syncwarp();
    fence_release();
    if (includes(peers, lane()))
      store_sys(notices_.slot(lane()).released[place], MoeCollective::operation());
  }

  /// For the warp that may have sent a piece, if the ranks have chosen another transport after all.
  __device__ void retract(int place) const {
    const Packet empty = Packet::filled(kEmptyWord);
    store(MoeCollective::members(), place, {{empty, empty, empty, empty}}, (1U << kPieceSweeps) - 1);
  }

  /// Waits for each of `packets` that is `used`, and erases it. `offset_of(i)` is its place in this
  /// rank's inbox, in bytes.
  template <int kCount, class OffsetOf>
  __device__ __forceinline__ void take(Packet (&packets)[kCount], unsigned used,
                                       OffsetOf offset_of) const {
    constexpr int kPollsPerLook = 8;
    PushSlot& slot = notices_.own_slot();
    const auto address = [&](int i) { return reinterpret_cast<Packet*>(slot.inbox[0] + offset_of(i)); };
    unsigned released = 0;
    int polls = 0;
    notices_.collective().wait([&] {
      if (++polls % kPollsPerLook == 0) {
#pragma unroll 1
        for (int i = 0; i < kCount; ++i) {
          if (includes(used, i) &&
              load_acquire(slot.released[offset_of(i) / kPieceBytes]) == MoeCollective::operation())
            released |= only(i);
        }
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (includes(used, i)) packets[i] = peek(address(i));
      }
      bool all = true;
#pragma unroll
      for (int i = 0; i < kCount; ++i) all &= !includes(used & ~released, i) || has_arrived(packets[i]);
      return together(all);
    });
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (includes(used, i)) erase(address(i));
    }
  }

 private:
  __device__ __forceinline__ void store(RankSet peers, int place, const Piece& piece,
                                        unsigned used) const {
#pragma unroll 1
    for (RankSet rest = peers; rest != 0; rest &= rest - 1) {
      std::byte* to = notices_.slot(__ffs(static_cast<int>(rest)) - 1).inbox[place];
#pragma unroll
      for (int i = 0; i < kPieceSweeps; ++i) {
        if (includes(used, i))
          gpu::send(reinterpret_cast<Packet*>(to) + i * kWarpSize + lane(), piece.packets[i]);
      }
    }
  }

  const MoePlan& plan_;
  const Notices& notices_;
};

}  // namespace commd::gpu
