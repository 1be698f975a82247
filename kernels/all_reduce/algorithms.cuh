// The two ways to sum. Both push to peers and poll only local memory. They work a lap at a time:
// the block's rows in [begin, end), which fit in the slot together. send_row() starts a row. Once
// the lap's first row is started, finish_lap() does the rest; finish_tile() does so for a kOneTile
// share.
#pragma once

#include "kernels/all_reduce/tile.cuh"

namespace commd::gpu {

/// Where `sender`'s piece lies among those that `receiver` gets from its peers.
__device__ inline int piece_index(int sender, int receiver) {
  return sender - static_cast<int>(sender > receiver);
}

/// Pieces are interleaved a line at a time, so that a receiver finds each peer's copy of a packet
/// at a constant offset from the first, which is here.
__device__ inline int interleaved(const Round& round, unsigned packet) {
  return static_cast<int>(packet / kLinePackets * kLinePackets * (round.world_size() - 1) +
                          packet % kLinePackets);
}

/// Replaces each of `own` by its sum over all ranks, and erases what the peers sent. The first
/// peer's copy of packet i is at inbox[i * step]; packets after the first count only if i < count.
template <class Format, int kPackets>
__device__ __forceinline__ void sum_in_rank_order(Round& round, Packet (&own)[kPackets], int count,
                                                  Packet* inbox, int step) {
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

  const int peers = round.world_size() - 1;
#pragma unroll 1
  for (int first = 0; first < peers; first += kBatch, inbox += kBatch * kLinePackets) {
    const auto for_batch = [&](auto visit) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (b > 0 && first + b >= peers) break;
        visit(b, inbox + b * kLinePackets);
      }
    };
    round.wait([&] {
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
      if (!all) return false;
      for_batch([&](int b, Packet* piece) {
#pragma unroll
        for (int i = 0; i < kPackets; ++i) {
          if (i == 0 || i < count) erase(piece + i * step);
        }
        if (first + b == round.rank()) add_own();
        add(got[b]);
      });
      return true;
    });
  }
  if (round.rank() == peers) add_own();
#pragma unroll
  for (int i = 0; i < kPackets; ++i) own[i] = sums[i].rounded();
}

/// Where a row's packets start in the slot.
__device__ inline int slot_row(const Plan& plan, int begin, int row) {
  return (row - begin + static_cast<int>(blockIdx.x)) * plan.slot_row_packets;
}

/// Calls `visit` for `count` ranks in a ring. Each rank starts after itself, so that they do not
/// all write to one at a time.
template <class Visit>
__device__ __forceinline__ void for_next_ranks(const Round& round, int count, Visit visit) {
#pragma unroll 1
  for (int peer = round.rank(); count > 0; --count) {
    peer = peer + 1 == round.world_size() ? 0 : peer + 1;
    visit(peer);
  }
}

/// Every rank sends its whole input to every peer: one trip, (ranks - 1) x the bytes.
struct OneShot {
  static constexpr Algorithm kAlgorithm = Algorithm::kOneShot;

  template <class Share>
  static __device__ __forceinline__ void send_row(const AllReduceArgs& args, Round& round,
                                                  const Share& share, int begin, int row,
                                                  const Share::Tile& first_tile) {
    share.read_row(args.op.input, row, first_tile, [&](int at, const Packet& value) {
      const Packet packet = sendable(value);
      const int place = slot_row(args.plan, begin, row) + interleaved(round, at);
      for_next_ranks(round, round.world_size() - 1, [&](int peer) {
        send(round.packets(peer) + (place + piece_index(round.rank(), peer) * kLinePackets),
             packet);
      });
    });
  }

  template <class Share, class Epilogue>
  static __device__ __forceinline__ void finish_lap(const AllReduceArgs& args, Round& round,
                                                    const Share& share, Epilogue& epilogue,
                                                    int begin, int end) {
    const Plan& plan = args.plan;
    const std::byte* input = args.op.input;
    for (int row = begin; row < end; row += plan.row_step) {
      const int next = row + plan.row_step;
      if (next < end) {
        send_row(args, round, share, begin, next, share.load(input, next, share.first_tile()));
      }
      const bool ok = epilogue(round, row, [&](int tile) {
        return sum(plan, round, share, slot_row(plan, begin, row), tile,
                   share.load(input, row, tile));
      });
      if (!ok) return;
    }
  }

  template <class Share, class Epilogue>
  static __device__ __forceinline__ void finish_tile(const AllReduceArgs& args, Round& round,
                                                     const Share& share, Epilogue& epilogue,
                                                     const Share::Tile& input) {
    const int row = share.first_row();
    epilogue(round, row, [&](int tile) {
      return sum(args.plan, round, share, slot_row(args.plan, row, row), tile, input);
    });
  }

 private:
  template <class Share>
  static __device__ __forceinline__ Share::Tile sum(const Plan& plan, Round& round,
                                                    const Share& share, int pieces, int tile,
                                                    Share::Tile values) {
    int count = 0;
    share.for_packets(tile, [&](int, int) { ++count; });
    if (count == 0) return values;
    Packet* inbox = round.packets(round.rank()) + (pieces + interleaved(round, tile));
    sum_in_rank_order<typename Share::Format>(round, values.at, count, inbox,
                                              plan.threads * (round.world_size() - 1));
    return values;
  }
};

/// Rank r sums segment r of every row and sends it back to all: two trips, under 2 x the bytes.
/// The three stages work on consecutive rows, so each waits for data sent a whole step earlier.
struct TwoShot {
  static constexpr Algorithm kAlgorithm = Algorithm::kTwoShot;

  template <class Share>
  static __device__ __forceinline__ void send_row(const AllReduceArgs& args, Round& round,
                                                  const Share& share, int begin, int row,
                                                  const Share::Tile& first_tile) {
    const Plan& plan = args.plan;
    share.read_row(args.op.input, row, first_tile, [&](int at, const Packet& value) {
      const auto owner = static_cast<int>(__umulhi(at, plan.piece_reciprocal));
      if (owner == round.rank()) return;
      const int place = slot_row(plan, begin, row) +
                        interleaved(round, at - owner * plan.piece_packets) +
                        piece_index(round.rank(), owner) * kLinePackets;
      send(round.packets(owner) + place, sendable(value));
    });
  }

  template <class Share, class Epilogue>
  static __device__ __forceinline__ void finish_lap(const AllReduceArgs& args, Round& round,
                                                    const Share& share, Epilogue& epilogue,
                                                    int begin, int end) {
    const int step = args.plan.row_step;
    for (int row = begin; row - step < end; row += step) {
      if (row + step < end) {
        send_row(args, round, share, begin, row + step,
                 share.load(args.op.input, row + step, share.first_tile()));
      }
      if (row < end) reduce(args, round, share, begin, row);
      if (row == begin) continue;
      const bool ok = epilogue(round, row - step, [&](int tile) {
        return gather(round, share, sums_row(args.plan, round, begin, row - step), tile);
      });
      if (!ok) return;
    }
  }

  template <class Share, class Epilogue>
  static __device__ __forceinline__ void finish_tile(const AllReduceArgs& args, Round& round,
                                                     const Share& share, Epilogue& epilogue,
                                                     const Share::Tile& /*input*/) {
    const int row = share.first_row();
    reduce(args, round, share, row, row);
    epilogue.load_early();  // Any sooner, and there would be no registers for it.
    epilogue(round, row, [&](int tile) {
      return gather(round, share, sums_row(args.plan, round, row, row), tile);
    });
  }

 private:
  static __device__ int sums_row(const Plan& plan, const Round& round, int begin, int row) {
    return slot_row(plan, begin, row) + (round.world_size() - 1) * plan.piece_packets;
  }

  template <class Share>
  static __device__ __forceinline__ void reduce(const AllReduceArgs& args, Round& round,
                                                const Share& share, int begin, int row) {
    const Plan& plan = args.plan;
    const int first = round.rank() * plan.piece_packets;
    const int last = min(first + plan.piece_packets, plan.row_packets);
#pragma unroll 1
    for (int at = first + static_cast<int>(threadIdx.x); at < last; at += plan.threads) {
      Packet sum[1] = {share.load_packet(share.row_of(args.op.input, row), at)};
      const int place = slot_row(plan, begin, row) + interleaved(round, at - first);
      sum_in_rank_order<typename Share::Format>(round, sum, 1, round.packets(round.rank()) + place,
                                                0);
      if (!round.ok()) return;
      // A sum holds only the canonical NaN, which is not kEmptyWord.
      for_next_ranks(round, round.world_size(), [&](int peer) {
        send(round.packets(peer) + (sums_row(plan, round, begin, row) + at), sum[0]);
      });
    }
  }

  template <class Share>
  static __device__ __forceinline__ Share::Tile gather(Round& round, const Share& share, int sums,
                                                       int tile) {
    Packet* inbox = round.packets(round.rank()) + sums;
    typename Share::Tile values;
    round.wait([&] {
      bool all = true;
      values = {};
      share.for_packets(tile, [&](int i, int at) { values.at[i] = peek(inbox + at); });
      share.for_packets(tile, [&](int i, int) { all &= has_arrived(values.at[i]); });
      return all;
    });
    share.for_packets(tile, [&](int, int at) { erase(inbox + at); });
    return values;
  }
};

}  // namespace commd::gpu
