// Gathers and scatters. Each is a type that sends a row, receives one and then calls Round::sync(),
// and poisons one. The kernel streams rows through it as all_reduce_streaming() does.
#pragma once

#include "kernels/all_reduce/fused_norm.cuh"
#include "kernels/all_reduce/kernel.cuh"
#include "kernels/core/bytes.cuh"

namespace commd::gpu {

/// Where a thread's packet of a row lies, if a row is a stretch of every rank's tokens.
template <class Format>
class Stretches {
 public:
  using Share = gpu::Share<Format, Streamed, 1, false>;

  __device__ Stretches(const AllReduceArgs& args, const Share& /*share*/) : args_(args) {}
  __device__ void pad(int /*thread*/, int /*threads*/) const {}

 protected:
  [[nodiscard]] __device__ const AllReduceOp& op() const { return args_.op; }
  /// Among one owner's tokens.
  [[nodiscard]] __device__ std::int64_t offset(int row) const {
    return (std::int64_t{row} * args_.plan.row_packets + threadIdx.x) * kPacketBytes;
  }
  /// Among all tokens.
  [[nodiscard]] __device__ std::int64_t offset(int row, int owner) const {
    return token_bytes() * op().split.first(owner) + offset(row);
  }
  /// How much of the packet the owner has; 0 or less if nothing.
  [[nodiscard]] __device__ int bytes(int row, int owner) const {
    const std::int64_t left = token_bytes() * op().split.count(owner) - offset(row);
    return static_cast<int>(greater<std::int64_t>(lesser<std::int64_t>(left, kPacketBytes), 0));
  }
  static __device__ Packet* inbox(const Round& round, Row row, int sender, int receiver) {
    return round.packets(receiver) + (row.place + interleaved(round, threadIdx.x) +
                                      piece_index(sender, receiver) * kLinePackets);
  }

 private:
  [[nodiscard]] __device__ std::int64_t token_bytes() const {
    return op().hidden * std::int64_t{sizeof(typename Format::Bits)};
  }

  const AllReduceArgs& args_;
};

/// Only the width of the format matters.
template <class Format>
class Gather : public Stretches<Format> {
  using Stretches<Format>::op, Stretches<Format>::offset, Stretches<Format>::bytes,
      Stretches<Format>::inbox;

 public:
  using Stretches<Format>::Stretches;

  __device__ void send_row(Round& round, Row row) const {
    const int own = round.rank();
    if (bytes(row.index, own) == 0) return;
    const Packet packet =
        sendable(load_bytes(op().input + offset(row.index), bytes(row.index, own)));
    for_next_ranks(round, round.world_size() - 1,
                   [&](int peer) { send(inbox(round, row, own, peer), packet); });
    store(row.index, own, packet);
  }

  __device__ bool receive_row(Round& round, Row row) const {
    for_next_ranks(round, round.world_size() - 1, [&](int peer) {
      if (bytes(row.index, peer) > 0)
        store(row.index, peer, take_packet(round, inbox(round, row, peer, round.rank())));
    });
    return round.sync();
  }

  __device__ void poison(int row) const {
#pragma unroll 1
    for (int owner = 0; owner < op().split.world_size; ++owner)
      store(row, owner, Packet::filled(kNanWord));
  }

 private:
  __device__ void store(int row, int owner, const Packet& packet) const {
    store_bytes(op().output + offset(row, owner), bytes(row, owner), packet);
  }
};

template <class Format>
class Scatter : public Stretches<Format> {
  using Stretches<Format>::op, Stretches<Format>::offset, Stretches<Format>::bytes,
      Stretches<Format>::inbox;

 public:
  using Stretches<Format>::Stretches;

  __device__ void send_row(Round& round, Row row) const {
    for_next_ranks(round, round.world_size() - 1, [&](int peer) {
      if (bytes(row.index, peer) > 0)
        send(inbox(round, row, round.rank(), peer), sendable(load(row.index, peer)));
    });
  }

  __device__ bool receive_row(Round& round, Row row) const {
    if (bytes(row.index, round.rank()) > 0) {
      Packet sum[1] = {load(row.index, round.rank())};
      sum_in_rank_order<Format>(round, sum, 1, inbox(round, row, 0, round.rank()), 0);
      store(row.index, sum[0]);
    }
    return round.sync();
  }

  __device__ void poison(int row) const { store(row, Packet::filled(kNanWord)); }

 private:
  [[nodiscard]] __device__ Packet load(int row, int owner) const {
    return load_bytes(op().input + offset(row, owner), bytes(row, owner));
  }
  __device__ void store(int row, const Packet& packet) const {
    store_bytes(op().output + offset(row), bytes(row, op().split.rank), packet);
  }
};

/// Row i is token i / ranks of rank i % ranks, if it has one. That rank sends it to itself too.
template <class ShareType, template <class> class Epilogue>
class GatherAndNorm {
 public:
  using Share = ShareType;

  __device__ GatherAndNorm(const AllReduceArgs& args, const Share& share)
      : split_(args.op.split), share_(share), prologue_(args, share), epilogue_(args, share) {}

  __device__ void send_row(Round& round, Row row) const {
    if (owner(row.index) != round.rank() || token(row.index) < 0) return;
    const int nth = row.index / split_.world_size;
    const auto started = prologue_.start(nth, share_.first_tile());
    read_row(round, share_, prologue_, nth, started, [&](int at, const Packet& value) {
      for_next_ranks(round, round.world_size(), [&](int peer) {
        send(round.packets(peer) + (row.place + at), sendable(value));
      });
    });
  }

  __device__ bool receive_row(Round& round, Row row) {
    if (token(row.index) < 0) return round.sync();
    return epilogue_(round, token(row.index), [&](int tile) {
      return share_.take(round, round.packets(round.rank()) + row.place, tile);
    });
  }

  __device__ void pad(int thread, int threads) const { epilogue_.pad(thread, threads); }
  __device__ void poison(int row) const {
    if (token(row) >= 0) epilogue_.poison(token(row));
  }

 private:
  [[nodiscard]] __device__ int owner(int row) const { return row % split_.world_size; }
  [[nodiscard]] __device__ int token(int row) const {
    const int nth = row / split_.world_size;
    return nth < split_.count(owner(row)) ? split_.first(owner(row)) + nth : -1;
  }

  const Split& split_;
  const Share& share_;
  const FinalizeInput<Share> prologue_;
  Epilogue<Share> epilogue_;
};

// A signature has no room for each rank's count, so thread p also tells rank p which tokens pass
// between them. A rank that agrees with all it hears has the right result, whatever others think.

__device__ inline void claim_tokens(const Round& round, const AllReduceOp& op) {
  const auto peer = static_cast<int>(threadIdx.x);
  if (peer >= round.world_size()) return;
  const int owner = op.owner_between(round.rank(), peer);
  round.slot(peer).claims[round.rank()].write(Round::operation(), op.split.first(owner),
                                              op.split.count(owner));
}

/// After Round::meet_peers().
__device__ inline void check_claims(Round& round, const AllReduceOp& op) {
  const auto peer = static_cast<int>(threadIdx.x);
  if (peer >= round.world_size() || !round.ok()) return;
  const TokenClaim& claim = round.slot(round.rank()).claims[peer];
  int first = 0;
  int count = 0;
  round.wait([&] { return claim.read(Round::operation(), first, count); });
  const int owner = op.owner_between(peer, round.rank());
  if (round.ok() && (first != op.split.first(owner) || count != op.split.count(owner)))
    round.refuse(FaultKind::kOtherCounts, only(peer));
}

/// A block is one team. Where ranks share a GPU it releases no dependent early, as a block may
/// never hear from its like on some rank.
template <class Exchange>
COMMD_ALL_REDUCE_KERNEL exchange_rows(const __grid_constant__ AllReduceArgs args) {
  const typename Exchange::Share share(args.plan);
  const bool is_helper = threadIdx.x >= args.plan.threads;
  const int turns = share.turns();
  take_turn(args.round);
  Exchange exchange(args, share);

  Round round(args.round);
  if (round.ok() && is_helper) {
    pace_ring(round, turns + 1, turns > kRingTurns);
  } else if (round.ok()) {
    if (Round::block() == 0) {
      round.greet_peers();
      claim_tokens(round, args.op);
    }
    for (int step = 0; step <= turns; ++step) {
      if (step < turns) exchange.send_row(round, share.row(step));
      if (step == 0) {
        round.meet_peers();
        check_claims(round, args.op);
      }
      if (!(step == 0 ? round.sync() : exchange.receive_row(round, share.row(step - 1)))) break;
    }
    pad_with_all_teams(args.plan, share, exchange);
  }
  if (!round.ok() && !is_helper) share.for_rows([&](int row) { exchange.poison(row); });
  round.leave();
}

}  // namespace commd::gpu
