// The two ways to sum. Both push to peers and poll only local memory. A row goes through
// send_row(), which is a read_row(), then reduce() if the method has one, then receive() for each
// of its tiles.
#pragma once

#include "kernels/all_reduce/prologues.cuh"

namespace commd::gpu {

/// Where `sender`'s piece lies among those that `receiver` gets from its peers.
__device__ inline int piece_index(int sender, int receiver) {
  return sender - static_cast<int>(sender > receiver);
}

/// Pieces are interleaved a line at a time, so that a receiver finds each peer's copy of a packet
/// at a constant offset from the first, which is here.
__device__ inline int interleaved(const Collective& collective, unsigned packet) {
  return static_cast<int>(packet / kLinePackets * kLinePackets * (collective.world_size() - 1) +
                          packet % kLinePackets);
}

/// Replaces each of `own` by its sum over all ranks, and erases what the peers sent. The first
/// peer's copy of packet i is at inbox[i * step]; packets after the first count only if i < count.
template <class Format, int kPackets>
__device__ __forceinline__ void sum_in_rank_order(Collective& collective, Packet (&own)[kPackets],
                                                  int count, Packet* inbox, int step) {
  // As many peers at once as there are registers for.
  constexpr int kBatch = kPackets == 1 ? 7 : 1;
  Values<Format> sums[kPackets];
#pragma unroll
  for (auto& sum : sums) sum = Values<Format>::negative_zero();
  const auto add = [&](const Packet(&packets)[kPackets]) {
#pragma unroll
    for (int i = 0; i < kPackets; ++i) sums[i].add(packets[i]);
  };
  const auto add_own = [&] {
#pragma unroll
    for (Packet& packet : own) pin(packet);
    add(own);
  };

  const int peers = collective.world_size() - 1;
#pragma unroll 1
  for (int first = 0; first < peers; first += kBatch, inbox += kBatch * kLinePackets) {
    const auto for_batch = [&](auto visit) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (b > 0 && first + b >= peers) break;
        visit(b, inbox + b * kLinePackets);
      }
    };
    collective.wait([&] {
      Packet got[kBatch][kPackets];
      bool all = true;
      for_batch([&](int b, const Packet* piece) {
#pragma unroll
        for (int i = 0; i < kPackets; ++i) {
          got[b][i] = i == 0 || i < count ? peek(piece + i * step) : Packet{};
        }
      });
      for_batch([&](int b, const Packet*) {
#pragma unroll
        for (const Packet& packet : got[b]) all &= has_arrived(packet);
      });
      if (!together(all)) return false;
      for_batch([&](int b, Packet* piece) {
#pragma unroll
        for (int i = 0; i < kPackets; ++i) {
          if (i == 0 || i < count) erase(piece + i * step);
        }
        if (first + b == collective.rank()) add_own();
        add(got[b]);
      });
      return true;
    });
  }
  if (collective.rank() == peers) add_own();
#pragma unroll
  for (int i = 0; i < kPackets; ++i) own[i] = sums[i].rounded();
}

/// Calls `visit` for `count` ranks in a ring. Each rank starts after itself, so that they do not
/// all write to one at a time.
template <class Visit>
__device__ __forceinline__ void for_next_ranks(const Collective& collective, int count,
                                               Visit visit) {
#pragma unroll 1
  for (int peer = collective.rank(); count > 0; --count) {
    peer = peer + 1 == collective.world_size() ? 0 : peer + 1;
    visit(peer);
  }
}

/// Every rank sends its whole input to every peer: one trip, (ranks - 1) x the bytes.
struct OneShot {
  static constexpr int kTrips = 1;
  static constexpr bool kKeepsInput = false;

  template <class ThreadTiles, class Prologue>
  static __device__ __forceinline__ ThreadTiles::Tile send_row(const Plan& /*plan*/,
                                                               Collective& collective,
                                                               const ThreadTiles& share,
                                                               const Prologue& prologue, Row row,
                                                               const Prologue::Started& started) {
    return read_row(collective, share, prologue, row.index, started,
                    [&](int at, const Packet& value) {
                      const Packet packet = sendable(value);
                      if constexpr (!ThreadTiles::kOneTile)
                        prologue.keep(collective, row, at, packet);
                      const int place = row.place + interleaved(collective, at);
                      for_next_ranks(collective, collective.world_size() - 1, [&](int peer) {
                        send(collective.packets(peer) +
                                 (place + piece_index(collective.rank(), peer) * kLinePackets),
                             packet);
                      });
                    });
  }

  /// `own()` gives this rank's input for the tile.
  template <class ThreadTiles, class Own>
  static __device__ __forceinline__ ThreadTiles::Tile receive(const Plan& plan,
                                                              Collective& collective,
                                                              const ThreadTiles& share, Row row,
                                                              int tile, Own own) {
    typename ThreadTiles::Tile values = own();
    if (ThreadTiles::kPackets > 1 && !ThreadTiles::kRagged && collective.world_size() == 2)
      return add_only_peer(collective, share, row, tile, values);
    int count = 0;
    share.for_packets(tile, [&](int, int) { ++count; });
    if (count == 0) return values;
    Packet* inbox =
        collective.packets(collective.rank()) + (row.place + interleaved(collective, tile));
    sum_in_rank_order<typename ThreadTiles::Format>(collective, values.at, count, inbox,
                                                    plan.threads * (collective.world_size() - 1));
    return values;
  }

 protected:
  /// One addition has no order, and needs no FP32.
  template <class ThreadTiles>
  static __device__ __forceinline__ ThreadTiles::Tile add_only_peer(Collective& collective,
                                                                    const ThreadTiles& share,
                                                                    Row row, int tile,
                                                                    ThreadTiles::Tile values) {
    const auto other =
        share.take(collective, collective.packets(collective.rank()) + row.place, tile);
#pragma unroll
    for (int i = 0; i < ThreadTiles::kPackets; ++i)
      values.at[i] = added<typename ThreadTiles::Format>(values.at[i], other.at[i]);
    return values;
  }
};

/// One-shot between two ranks, for rows of one tile. That leaves registers in which a streaming
/// block keeps its input, and so reads it only once.
struct Swap : OneShot {
  static constexpr bool kKeepsInput = true;

  template <class ThreadTiles, class Prologue>
  static __device__ __forceinline__ ThreadTiles::Tile send_row(const Plan& /*plan*/,
                                                               Collective& collective,
                                                               const ThreadTiles& share,
                                                               const Prologue& prologue, Row row,
                                                               const Prologue::Started& started) {
    static_assert(ThreadTiles::kNarrow);
    return read_row(
        collective, share, prologue, row.index, started, [&](int at, const Packet& value) {
          send(collective.packets(1 - collective.rank()) + (row.place + at), sendable(value));
        });
  }

  template <class ThreadTiles, class Own>
  static __device__ __forceinline__ ThreadTiles::Tile receive(const Plan& /*plan*/,
                                                              Collective& collective,
                                                              const ThreadTiles& share, Row row,
                                                              int tile, Own own) {
    return add_only_peer(collective, share, row, tile, own());
  }
};

/// Rank r sums segment r of every row and sends it back to all: two trips, under 2 x the bytes.
struct TwoShot {
  static constexpr int kTrips = 2;
  static constexpr bool kKeepsInput = false;

  template <class ThreadTiles, class Prologue>
  static __device__ __forceinline__ ThreadTiles::Tile send_row(const Plan& plan,
                                                               Collective& collective,
                                                               const ThreadTiles& share,
                                                               const Prologue& prologue, Row row,
                                                               const Prologue::Started& started) {
    return read_row(collective, share, prologue, row.index, started,
                    [&](int at, const Packet& value) {
                      const auto owner = static_cast<int>(__umulhi(at, plan.piece_reciprocal));
                      const int in_piece = at - owner * plan.piece_packets;
                      if (owner == collective.rank())
                        return prologue.keep(collective, row, in_piece, sendable(value));
                      const int place = row.place + interleaved(collective, in_piece) +
                                        piece_index(collective.rank(), owner) * kLinePackets;
                      send(collective.packets(owner) + place, sendable(value));
                    });
  }

  /// The caller is `thread` of the `threads` that share the segment.
  template <class Format, class Prologue>
  static __device__ __forceinline__ void reduce(const Plan& plan, Collective& collective,
                                                const Prologue& prologue, Row row, int thread,
                                                int threads) {
    const int first = collective.rank() * plan.piece_packets;
    const int last = min(first + plan.piece_packets, plan.row_packets);
#pragma unroll 1
    for (int at = first + thread; at < last; at += threads) {
      Packet sum[1] = {prologue.own(collective, row, at, at - first)};
      Packet* inbox =
          collective.packets(collective.rank()) + (row.place + interleaved(collective, at - first));
      sum_in_rank_order<Format>(collective, sum, 1, inbox, 0);
      if (!collective.ok()) return;
      // A sum holds only the canonical NaN, which is not kEmptyWord.
      if (Packet* all = collective.packets_of_all()) {
        send_to_all(all + (sums_place(plan, collective, row) + at), sum[0]);
        continue;
      }
      for_next_ranks(collective, collective.world_size(), [&](int peer) {
        send(collective.packets(peer) + (sums_place(plan, collective, row) + at), sum[0]);
      });
    }
  }

  template <class ThreadTiles, class Own>
  static __device__ __forceinline__ ThreadTiles::Tile receive(const Plan& plan,
                                                              Collective& collective,
                                                              const ThreadTiles& share, Row row,
                                                              int tile, Own /*own*/) {
    return share.take(collective,
                      collective.packets(collective.rank()) + sums_place(plan, collective, row),
                      tile);
  }

 private:
  static __device__ int sums_place(const Plan& plan, const Collective& collective, Row row) {
    return row.place + (collective.world_size() - 1) * plan.piece_packets;
  }
};

}  // namespace commd::gpu
