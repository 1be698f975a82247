// A large sum whose inputs all lie in the arenas, where peers read them.
//
// A block takes its rows in rounds. For each, it sums its rank's segment of the rows into its own
// slot and raises a flag. The same block of every rank reads those sums a round later, and runs the
// epilogue. That moves half as many bytes through L2 as pushing does, but has more crossings.
#pragma once

#include "kernels/all_reduce/kernel.cuh"

namespace commd::gpu {

/// Every rank's input, as this block has heard of it.
class PeerInputs {
 public:
  /// For the whole block. False if the call has failed, or some rank has offered none.
  static __device__ bool hear(const InPlaceArgs& args, Collective& collective) {
    collective.check_headers();
    const auto peer = static_cast<int>(Collective::thread());
    bool has_offered = true;
    if (peer < collective.world_size() && collective.ok()) {
      const InputOffer offer = await_offer(collective, peer);
      has_offered = offer.is_made();
      if (has_offered && collective.ok()) follow(args, collective, peer, offer);
    }
    return collective.sync() && !barrier_or(!has_offered);
  }

  static __device__ const std::byte* of(int rank) { return addresses()[rank]; }

 private:
  static __device__ const std::byte** addresses() {
    __shared__ const std::byte* block_addresses[kMaxRanks];
    return block_addresses;
  }

  static __device__ InputOffer await_offer(Collective& collective, int peer) {
    const std::uint64_t& word = collective.slot(collective.rank()).input_offers[peer];
    std::uint64_t offer = 0;
    // A fresh slot's word is all ones, which no offer is.
    collective.wait([&] {
      offer = load_acquire(word) - (Collective::operation() << 32);
      return offer < UINT32_MAX;
    });
    return {static_cast<std::uint32_t>(offer)};
  }

  static __device__ void follow(const InPlaceArgs& args, Collective& collective, int peer,
                                InputOffer offer) {
    const CollectiveArgs& call = args.call.collective;
    const std::int64_t offset = offer.offset_bytes();
    addresses()[peer] = args.arenas.bases[peer] + offset;
    if (!is_mapped(offset, call.input_bytes, args.arenas.bytes,
                   call.group.status->ranks[collective.rank()].mapped_arena_bytes))
      collective.refuse(FaultKind::kBadOffer, only(peer));
  }
};

/// The sums of a team's rows, which go round kRingTurns rounds of each rank's slot.
template <class ThreadTiles>
class SegmentSums {
  using Format = ThreadTiles::Format;
  using Tile = ThreadTiles::Tile;

 public:
  __device__ SegmentSums(const InPlaceArgs& args, const Collective& collective,
                         const ThreadTiles& share)
      : plan_(args.call.plan), in_place_(args.plan), collective_(collective), share_(share) {}

  /// For the threads that hold tiles. Sums this rank's segment of each row of the round.
  __device__ __forceinline__ void make(int round) const {
    const int ranks = collective_.world_size();
    const Items all{static_cast<int>(threadIdx.x), items(), plan_.threads};
    if (ranks <= 2) return make_in_batches<2>(round, all);
    ranks <= 4 ? make_in_batches<4>(round, all) : make_in_batches<kLoads>(round, all);
  }

  /// For the summing threads. The same for the row of turn `nth` alone.
  __device__ __forceinline__ void make_row(int round, int nth) const {
    const int first = nth * in_place_.segment_packets;
    make_in_batches<kLoads>(round, {first + static_cast<int>(threadIdx.x) - plan_.threads,
                                    first + in_place_.segment_packets, plan_.summing_threads});
  }

  /// A tile of the row of turn `nth` in the round, from the ranks that have summed it.
  [[nodiscard]] __device__ __forceinline__ Tile load(int round, int nth, int tile) const {
    Tile values{};
    share_.for_packets(tile, [&](int i, int at) {
      const auto owner = static_cast<int>(__umulhi(at, in_place_.segment_reciprocal));
      values.at[i] = peek(collective_.packets(owner) +
                          (place(round, nth) + at - owner * in_place_.segment_packets));
    });
    return values;
  }

  /// Once no peer reads them any more.
  __device__ void erase_all(int rounds) const {
#pragma unroll 1
    for (int round = 0; round < min(rounds, kRingTurns); ++round) {
#pragma unroll 1
      for (int index = static_cast<int>(threadIdx.x); index < items(); index += plan_.threads) {
        if (const Item at = item(round, index); at.exists) erase(own_sums() + at.place);
      }
    }
  }

 private:
  /// How many packets a thread has in flight.
  static constexpr int kLoads = 8;

  /// A packet of this rank's segment of some row of a round.
  struct Item {
    bool exists;
    int place;
    std::int64_t offset;  // In the inputs.
  };

  /// Those that a thread takes.
  struct Items {
    int first;
    int end;
    int step;
  };

  [[nodiscard]] __device__ Packet* own_sums() const {
    return collective_.packets(collective_.rank());
  }
  [[nodiscard]] __device__ int items() const {
    return in_place_.round_turns * in_place_.segment_packets;
  }

  [[nodiscard]] __device__ int place(int round, int nth) const {
    const int turn =
        static_cast<int>(static_cast<unsigned>(round) % kRingTurns) * in_place_.round_turns + nth;
    return share_.row(turn).index * in_place_.segment_packets;
  }

  [[nodiscard]] __device__ Item item(int round, int index) const {
    const auto nth = static_cast<int>(__umulhi(index, in_place_.segment_reciprocal));
    const int in_segment = index - nth * in_place_.segment_packets;
    const int at = collective_.rank() * in_place_.segment_packets + in_segment;
    const int row = share_.row(round * in_place_.round_turns + nth).index;
    return {index < items() && at < plan_.row_packets && row < plan_.rows,
            place(round, nth) + in_segment,
            (std::int64_t{row} * plan_.row_packets + at) * kPacketBytes};
  }

  static __device__ Packet load_input(int rank, std::int64_t offset) {
    return Streamed::load<Format>(PeerInputs::of(rank) + offset, 0, 0);
  }

  template <int kRanks>
  __device__ __forceinline__ void make_in_batches(int round, Items own) const {
    constexpr int kItems = kLoads / kRanks;
    const int ranks = collective_.world_size();
#pragma unroll 1
    for (int first = own.first; first < own.end; first += kItems * own.step) {
      Packet got[kItems][kRanks];
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const Item at = item(round, first + i * own.step);
#pragma unroll
        for (int rank = 0; rank < kRanks; ++rank)
          got[i][rank] = at.exists && rank < ranks ? load_input(rank, at.offset)
                                                   : Packet::filled(Format::kNegativeZero);
      }
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const Item at = item(round, first + i * own.step);
        if (!at.exists) continue;
        auto sum = Values<Format>::of(got[i][0]);
#pragma unroll
        for (int rank = 1; rank < kRanks; ++rank) sum.add(got[i][rank]);
#pragma unroll 4
        for (int rank = kRanks; kItems == 1 && rank < ranks; ++rank)
          sum.add(load_input(rank, at.offset));
        send(own_sums() + at.place, sum.rounded());
      }
    }
  }

  const Plan& plan_;
  const InPlacePlan& in_place_;
  const Collective& collective_;
  const ThreadTiles& share_;
};

/// A block's rounds. Its threads that hold tiles call work(), its summing threads help(), and the
/// rest pace(). Those that help make the sums from the third round on, beside the epilogue.
template <class ThreadTiles, class Epilogue>
class InPlaceRounds {
  using Tile = ThreadTiles::Tile;

 public:
  __device__ InPlaceRounds(const InPlaceArgs& args, Collective& collective,
                           const ThreadTiles& share)
      : args_(args),
        collective_(collective),
        share_(share),
        sums_(args, collective, share),
        rounds_(ceil_div(share.turns(), args.plan.round_turns)) {}

  __device__ __forceinline__ void work(Epilogue& epilogue) const {
#pragma unroll 1
    for (int round = -1; round < rounds_; ++round) {
      if (round + 1 < rounds_ && (round < 1 || !has_helpers(args_))) sums_.make(round + 1);
      if (!collective_.sync()) return;
      if (round == 0) collective_.release_dependents();
      if (round >= 0 && !finish(round, epilogue)) return;
    }
    if (collective_.sync()) sums_.erase_all(rounds_);
  }

  /// A plain sum is over too soon for a few threads to keep up with it.
  static __device__ bool has_helpers(const InPlaceArgs& args) {
    return !Epilogue::kIsBrief && args.call.plan.summing_threads > 0;
  }

  __device__ __forceinline__ void help() const {
#pragma unroll 1
    for (int round = -1; round < rounds_; ++round) {
      if (!collective_.sync()) return;
#pragma unroll 1
      for (int nth = 0; round >= 0 && nth < turns_in(round); ++nth) {
        if (round + 2 < rounds_) sums_.make_row(round + 2, nth);
        if (!collective_.sync()) return;
      }
    }
    collective_.sync();
  }

  /// A rank that has made round r says r + 1. It had finished round r - 2 by then, so a rank that
  /// has heard that of all may make round r + 2, over r - 2. A rank that has finished every round
  /// says one more. Only then is it known to have left its input alone while this rank read it.
  __device__ __forceinline__ void pace() const {
    const StepCounts counts(collective_, share_.channel(), rounds_ + 1);
    prefetch_residual(0);
#pragma unroll 1
    for (int round = -1; round < rounds_; ++round) {
      if (round >= 0) counts.await(round + 1);
      if (!collective_.sync()) return;
      if (round + 1 < rounds_) counts.release(round + 2);
      const int barriers = round < 0 ? 0 : Epilogue::kIsBrief ? 1 : turns_in(round);
#pragma unroll 1
      for (int i = 0; i < barriers; ++i) {
        prefetch_residual(first_turn(round) + i + 1);
        if (!collective_.sync()) return;
      }
    }
    counts.tell(rounds_ + 1);  // All that the block has read has been used, so this needs no fence.
    counts.await(rounds_ + 1);
    collective_.sync();
  }

 private:
  [[nodiscard]] __device__ int first_turn(int round) const {
    return round * args_.plan.round_turns;
  }
  [[nodiscard]] __device__ int turns_in(int round) const {
    return min(share_.turns() - first_turn(round), args_.plan.round_turns);
  }
  [[nodiscard]] __device__ bool has_row(int round, int nth) const {
    return nth < args_.plan.round_turns && share_.has_row(first_turn(round) + nth);
  }
  [[nodiscard]] __device__ int row(int round, int nth) const {
    return share_.row(first_turn(round) + nth).index;
  }

  /// For the pacing warp. A row's threads would otherwise wait for DRAM between every two barriers.
  __device__ void prefetch_residual(int turn) const {
    const Plan& plan = args_.call.plan;
    const std::byte* residual = args_.call.op.residual;
    if (residual == nullptr || !share_.has_row(turn)) return;
#pragma unroll 1
    for (auto at = static_cast<int>(threadIdx.x % kWarpSize) * kLinePackets; at < plan.row_packets;
         at += kWarpSize * kLinePackets)
      prefetch_line(share_.row_of(residual, share_.row(turn).index) + at * kPacketBytes);
  }

  __device__ __forceinline__ bool finish(int round, Epilogue& epilogue) const {
    if constexpr (Epilogue::kIsBrief) return copy(round);
    const auto load_ahead = [&](int nth) {
      return ThreadTiles::kNarrow && has_row(round, nth)
                 ? sums_.load(round, nth, share_.first_tile())
                 : Tile{};
    };
    Tile next = load_ahead(0);
#pragma unroll 1
    for (int nth = 0; nth < turns_in(round); ++nth) {
      const auto sum = [&](int tile) {
        if (!ThreadTiles::kNarrow) return sums_.load(round, nth, tile);
        const Tile now = next;
        next = load_ahead(nth + 1);
        return now;
      };
      if (!(has_row(round, nth) ? epilogue(collective_, row(round, nth), sum) : collective_.sync()))
        return false;
    }
    return true;
  }

  /// For a plain sum, whose rows need no barriers between them.
  __device__ __forceinline__ bool copy(int round) const {
    constexpr int kRows = 4;
#pragma unroll 1
    for (int first = 0; first < turns_in(round); first += kRows) {
#pragma unroll 1
      for (int tile = share_.first_tile(); share_.holds(tile); tile += share_.tile_step()) {
        Tile got[kRows];
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          got[i] = has_row(round, first + i) ? sums_.load(round, first + i, tile) : Tile{};
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (has_row(round, first + i))
            share_.store(args_.call.op.output, row(round, first + i), tile, got[i]);
        }
      }
    }
    return collective_.sync();
  }

  const InPlaceArgs& args_;
  Collective& collective_;
  const ThreadTiles& share_;
  const SegmentSums<ThreadTiles> sums_;
  const int rounds_;
};

/// For a rank that offers its input. Unless all do, it is all_reduce_streaming().
template <class Method, class ThreadTiles, template <class> class Epilogue>
COMMD_ALL_REDUCE_KERNEL all_reduce_in_place(const __grid_constant__ InPlaceArgs args) {
  const AllReduceArgs& call = args.call;
  ThreadTiles share(call.plan);
  const Channels channels(call, share);
  take_turn(call.collective);
  Epilogue<ThreadTiles> epilogue(call, share);
  using Rounds = InPlaceRounds<ThreadTiles, Epilogue<ThreadTiles>>;

  Collective collective(call.collective);
  if (collective.ok() && Collective::block() == 0) announce(call, collective);
  const bool has_channel = channels.begin(collective);
  const bool is_in_place = has_channel && PeerInputs::hear(args, collective);
  if (is_in_place && threadIdx.x < call.plan.threads) {
    channels.for_each(collective, [&] {
      Rounds(args, collective, share).work(epilogue);
      pad_with_all_teams(call.plan, share, epilogue);
    });
  } else if (is_in_place && Rounds::has_helpers(args) &&
             threadIdx.x < call.plan.threads + call.plan.summing_threads) {
    channels.for_each(collective, [&] { Rounds(args, collective, share).help(); });
  } else if (is_in_place) {
    channels.for_each(collective, [&] { Rounds(args, collective, share).pace(); });
  } else if (has_channel && collective.ok()) {
    const ReadInput<ThreadTiles> prologue(call, share);
    push_rows<Method>(call, collective, share, prologue, epilogue, {}, false);
  }
  if (!collective.ok()) channels.poison(epilogue);
  collective.leave();
}

}  // namespace commd::gpu
