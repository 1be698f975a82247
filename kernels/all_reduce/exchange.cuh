// Gathers and scatters. Each is a type that sends a row, receives one and then calls
// Collective::sync(), and poisons one. The kernel streams rows through it as all_reduce_streaming()
// does.
#pragma once

#include "kernels/all_reduce/fused_norm.cuh"
#include "kernels/all_reduce/kernel.cuh"
#include "kernels/core/bytes.cuh"

namespace commd::gpu {

/// Where a thread's packet of a row lies, if a row is a stretch of every rank's tokens.
template <class Format>
class Stretches {
 public:
  using ThreadTiles = gpu::ThreadTiles<Format, Streamed, 1, false>;

  __device__ Stretches(const AllReduceArgs& args, const ThreadTiles& /*share*/) : args_(args) {}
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
  static __device__ Packet* inbox(const Collective& collective, Row row, int sender, int receiver) {
    return collective.packets(receiver) + (row.place + interleaved(collective, threadIdx.x) +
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

  __device__ void send_row(Collective& collective, Row row) const {
    const int own = collective.rank();
    if (bytes(row.index, own) == 0) return;
    const Packet packet =
        sendable(load_bytes(op().input + offset(row.index), bytes(row.index, own)));
    for_next_ranks(collective, collective.world_size() - 1,
                   [&](int peer) { send(inbox(collective, row, own, peer), packet); });
    store(row.index, own, packet);
  }

  __device__ bool receive_row(Collective& collective, Row row) const {
    for_next_ranks(collective, collective.world_size() - 1, [&](int peer) {
      if (bytes(row.index, peer) > 0)
        store(row.index, peer,
              take_packet(collective, inbox(collective, row, peer, collective.rank())));
    });
    return collective.sync();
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

  __device__ void send_row(Collective& collective, Row row) const {
    for_next_ranks(collective, collective.world_size() - 1, [&](int peer) {
      if (bytes(row.index, peer) > 0)
        send(inbox(collective, row, collective.rank(), peer), sendable(load(row.index, peer)));
    });
  }

  __device__ bool receive_row(Collective& collective, Row row) const {
    if (bytes(row.index, collective.rank()) > 0) {
      Packet sum[1] = {load(row.index, collective.rank())};
      sum_in_rank_order<Format>(collective, sum, 1, inbox(collective, row, 0, collective.rank()),
                                0);
      store(row.index, sum[0]);
    }
    return collective.sync();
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
template <class Tiles, template <class> class Epilogue>
class GatherAndNorm {
 public:
  using ThreadTiles = Tiles;

  __device__ GatherAndNorm(const AllReduceArgs& args, const ThreadTiles& share)
      : split_(args.op.split), share_(share), prologue_(args, share), epilogue_(args, share) {}

  __device__ void send_row(Collective& collective, Row row) const {
    if (owner(row.index) != collective.rank() || token(row.index) < 0) return;
    const int nth = row.index / split_.world_size;
    const auto started = prologue_.start(nth, share_.first_tile());
    read_row(collective, share_, prologue_, nth, started, [&](int at, const Packet& value) {
      for_next_ranks(collective, collective.world_size(), [&](int peer) {
        send(collective.packets(peer) + (row.place + at), sendable(value));
      });
    });
  }

  __device__ bool receive_row(Collective& collective, Row row) {
    if (token(row.index) < 0) return collective.sync();
    return epilogue_(collective, token(row.index), [&](int tile) {
      return share_.take(collective, collective.packets(collective.rank()) + row.place, tile);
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
  const ThreadTiles& share_;
  const FinalizeInput<ThreadTiles> prologue_;
  Epilogue<ThreadTiles> epilogue_;
};

// A signature has no room for each rank's count, so thread p also tells rank p which tokens pass
// between them. A rank that agrees with all it hears has the right result, whatever others think.

__device__ inline void claim_tokens(const Collective& collective, const AllReduceOp& op) {
  const auto peer = static_cast<int>(threadIdx.x);
  if (peer >= collective.world_size()) return;
  const int owner = op.owner_between(collective.rank(), peer);
  collective.slot(peer).claims[collective.rank()].write(
      Collective::operation(), op.split.first(owner), op.split.count(owner));
}

/// After Collective::check_headers().
__device__ inline void check_claims(Collective& collective, const AllReduceOp& op) {
  const auto peer = static_cast<int>(threadIdx.x);
  if (peer >= collective.world_size() || !collective.ok()) return;
  const TokenClaim& claim = collective.slot(collective.rank()).claims[peer];
  int first = 0;
  int count = 0;
  collective.wait([&] { return claim.read(Collective::operation(), first, count); });
  const int owner = op.owner_between(peer, collective.rank());
  if (collective.ok() && (first != op.split.first(owner) || count != op.split.count(owner)))
    collective.refuse(FaultKind::kOtherCounts, only(peer));
}

/// A block is one team. Where ranks share a GPU it releases no dependent early, as a block may
/// never hear from its like on some rank.
template <class Exchange>
COMMD_ALL_REDUCE_KERNEL exchange_rows(const __grid_constant__ AllReduceArgs args) {
  const typename Exchange::ThreadTiles share(args.plan);
  const bool is_helper = threadIdx.x >= args.plan.threads;
  const int turns = share.turns();
  take_turn(args.collective);
  Exchange exchange(args, share);

  Collective collective(args.collective);
  if (collective.ok() && Collective::block() == 0) collective.send_header();
  if (collective.ok() && is_helper) {
    pace_ring(collective, share.channel(), turns + 1, turns > kRingTurns);
  } else if (collective.ok()) {
    if (Collective::block() == 0) claim_tokens(collective, args.op);
    for (int step = 0; step <= turns; ++step) {
      if (step < turns) exchange.send_row(collective, share.row(step));
      if (step == 0) {
        collective.check_headers();
        check_claims(collective, args.op);
      }
      if (!(step == 0 ? collective.sync() : exchange.receive_row(collective, share.row(step - 1))))
        break;
    }
    pad_with_all_teams(args.plan, share, exchange);
  }
  if (!collective.ok() && !is_helper) share.for_rows([&](int row) { exchange.poison(row); });
  collective.leave();
}

}  // namespace commd::gpu
