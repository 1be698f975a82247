// Pieces that show their own arrival, so that they need no fence and no flag.
//
// An inbox is full of empty words, as an all-reduce's slot is. But a dispatch carries any bits, and
// must not change them. So a warp whose piece has a word that looks empty also releases a flag, at
// which the receiver looks if its wait lasts.
#pragma once

#include "kernels/moe/push/notices.cuh"

namespace commd::gpu {

inline constexpr int kNoItem = INT32_MAX;

/// Pieces are dealt to the data warps from the last, since the first have words to poll. One
/// token's go to different blocks.
__device__ inline int first_item(const MoePlan& plan) {
  const unsigned turn = kDataWarps - warp();
  return turn < kDataWarps ? static_cast<int>(turn) * plan.blocks.value + block() : kNoItem;
}
__device__ inline int item_step(const MoePlan& plan) { return kDataWarps * plan.blocks.value; }

/// What a lane has of a piece on the wire. The rest is zero.
struct Parcel {
  Piece piece;
  std::uint32_t word;
};

/// How much of a Parcel travels.
struct Filling {
  int bytes;  ///< Packet i does if this is over i sweeps.
  bool has_word;

  [[nodiscard]] __device__ bool has_packet(int i) const { return bytes > i * kSweepBytes; }
};

/// kEmptyWord if that or any of the packets' words is.
template <int kCount>
__device__ std::uint32_t greatest_word(const Packet (&packets)[kCount], std::uint32_t word = 0) {
#pragma unroll
  for (const Packet& packet : packets) {
#pragma unroll
    for (const std::uint32_t each : packet.words) word = max(word, each);
  }
  return word;
}

class Inbox {
 public:
  __device__ Inbox(const MoeArgs& args, const Notices& notices)
      : plan_(args.plan), notices_(notices) {}

  /// Where piece `piece` of a token of `source` goes, in any rank's inbox.
  [[nodiscard]] __device__ unsigned place(int source, int token, int piece) const {
    return source * plan_.push.inbox_pieces + token * plan_.push.pieces.value + piece;
  }

  /// For a warp.
  __device__ __forceinline__ void send(RankSet peers, unsigned place, const Parcel& parcel,
                                       Filling filling) const {
#pragma unroll 1
    for (RankSet rest = peers; rest != 0; rest ^= only(last_of(rest)))
      store(notices_.slot(last_of(rest)).inbox[place], parcel, filling);
    if (__any_sync(kAllLanes, greatest_word(parcel.piece.packets, parcel.word) == kEmptyWord)) {
      __syncwarp();
      fence_release();
      if (includes(peers, lane()))
        store_sys(notices_.slot(lane()).released[place], MoeCollective::operation());
    }
  }

  /// For the warp that may have sent a piece, if the ranks have chosen another transport after all.
  __device__ void retract(unsigned place) const {
#pragma unroll 1
    for (int peer = 0; peer < kMaxRanks; ++peer) {
      if (notices_.has(peer)) store(notices_.slot(peer).inbox[place], empty(), {kPieceBytes, true});
    }
  }

  /// For a warp. Waits for a piece, and erases it.
  [[nodiscard]] __device__ __forceinline__ Parcel take(unsigned place, Filling filling) const {
    std::byte* from = notices_.own_slot().inbox[place];
    Parcel parcel{};
    const auto look = [&] {
#pragma unroll
      for (int i = 0; i < kPieceSweeps; ++i) {
        if (filling.has_packet(i)) parcel.piece.packets[i] = peek(packet_of(from, i));
      }
      if (filling.has_word) parcel.word = load_sys(word_of(from));
      return greatest_word(parcel.piece.packets, parcel.word);
    };
    await(look, [&] { return is_released(notices_.own_slot(), from); });
    store(from, empty(), filling);
    return parcel;
  }

  /// For a warp. Calls `look()`, which gives the greatest_word() that it has loaded, until all
  /// lanes have theirs. `is_settled()` says that the next look() will find them, however they look.
  template <class Look, class IsSettled>
  static __device__ __forceinline__ void await(Look look, IsSettled is_settled) {
    constexpr int kPollsPerFlag = 8;
    constexpr unsigned kPauseNs = 100;
    int polls = 0;
    bool settled = false;
    DataWarps::wait([&] {
      // Each look is kilobytes, which would hold up the stores that it waits for.
      if (polls > 0) __nanosleep(kPauseNs);
      if (++polls % kPollsPerFlag == 0) settled = is_settled();
      return (look() != kEmptyWord) | settled;
    });
  }

  /// Of the piece that has `address`, in this rank's inbox.
  static __device__ bool is_released(const PushSlot& slot, const std::byte* address) {
    const auto place = static_cast<unsigned>(address - slot.inbox[0]) / kInboxPieceBytes;
    return load_acquire(slot.released[place]) == MoeCollective::operation();
  }

 private:
  static __device__ Packet* packet_of(std::byte* piece, int sweep) {
    return reinterpret_cast<Packet*>(piece) + threadIdx.x % kWarpSize + sweep * kWarpSize;
  }
  static __device__ std::uint32_t& word_of(std::byte* piece) {
    return reinterpret_cast<std::uint32_t*>(piece + kPieceBytes)[threadIdx.x % kWarpSize];
  }
  static __device__ Parcel empty() {
    const Packet packet = Packet::filled(kEmptyWord);
    return {{{packet, packet, packet, packet}}, kEmptyWord};
  }

  static __device__ __forceinline__ void store(std::byte* to, const Parcel& parcel,
                                               Filling filling) {
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i) {
      if (filling.has_packet(i)) gpu::send(packet_of(to, i), parcel.piece.packets[i]);
    }
    if (filling.has_word) store_sys(word_of(to), parcel.word);
  }

  const MoePlan& plan_;
  const Notices& notices_;
};

}  // namespace commd::gpu
