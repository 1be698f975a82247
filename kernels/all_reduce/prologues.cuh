// Where a rank's input comes from. A tile is read in two parts: start() issues loads and waits for
// none, and finish() makes the tile of them. A whole warp calls both. What the rank sends and needs
// again goes to keep(), with its place in a piece of the slot, and comes back from own().
#pragma once

#include "kernels/all_reduce/finalize.cuh"
#include "kernels/all_reduce/tile.cuh"

namespace commd::gpu {

template <class ThreadTiles>
class ReadInput {
  using Tile = ThreadTiles::Tile;

 public:
  using Started = Tile;
  /// Whether it leaves registers for other loads that are under way.
  static constexpr bool kIsLight = true;

  __device__ ReadInput(const AllReduceArgs& args, const ThreadTiles& share)
      : op_(args.op), share_(share) {}

  [[nodiscard]] __device__ Tile start(int row, int tile) const {
    return share_.load_first(op_.input, row, tile);
  }
  __device__ Tile finish(Collective& /*round*/, int /*row*/, int /*tile*/,
                         const Tile& started) const {
    return started;
  }

  __device__ void keep(Collective& /*round*/, Row /*row*/, int /*place*/,
                       const Packet& /*sent*/) const {}
  __device__ Tile own(Collective& /*round*/, Row row, int tile) const {
    return share_.load(op_.input, row.index, tile);
  }
  __device__ Packet own(Collective& /*round*/, Row row, int at, int /*place*/) const {
    return share_.load_packet(share_.row_of(op_.input, row.index), at);
  }

 private:
  const AllReduceOp& op_;
  const ThreadTiles& share_;
};

/// Finalizes expert rows, if the call has any.
template <class ThreadTiles>
class FinalizeInput {
  using Format = ThreadTiles::Format;
  using Tile = ThreadTiles::Tile;

 public:
  using Started = Choice;
  static constexpr bool kIsLight = false;

  __device__ FinalizeInput(const AllReduceArgs& args, const ThreadTiles& share)
      : experts_(args.op.experts), plan_(args.plan), share_(share), plain_(args, share) {}

  [[nodiscard]] __device__ Choice start(int row, int /*tile*/) const {
    return experts_.replace_input() ? read_choice<Format>(experts_, row, 0) : Choice{};
  }

  __device__ __forceinline__ Tile finish(Collective& collective, int row, int tile,
                                         Choice choice) const {
    constexpr int kBatch = ThreadTiles::kRagged ? 1 : (ThreadTiles::kOneTile ? 8 : 4);
    if (!experts_.replace_input()) return plain_.start(row, tile);
    int bad_row = -1;
    Tile values{};
    // Rolled up, for the size of the code. Each packet pushes the last to the front.
    static_assert(ThreadTiles::kPackets <= 2);
#pragma unroll 1
    for (int i = 0; i < ThreadTiles::kPackets; ++i) {
      const int at = share_.packet(tile, i);
      const auto load = [&](const std::byte* tensor, int index, bool wanted, std::uint32_t absent) {
        return wanted && share_.holds(at) ? share_.load_packet(share_.row_of(tensor, index), at)
                                          : Packet::filled(absent);
      };
      values.at[0] = values.at[ThreadTiles::kPackets - 1];
      const Packet shared =
          load(experts_.shared, row, experts_.shared != nullptr, Format::kNegativeZero);
      const Packet routed = sum_expert_rows<Format, kBatch>(
          experts_, row, choice, bad_row,
          [&](int named) { return load(experts_.data, named, named >= 0, 0); });
      values.at[ThreadTiles::kPackets - 1] = added<Format>(routed, shared);
    }
    if (bad_row != -1)
      collective.refuse(FaultKind::kBadRow, only(collective.rank()), experts_.first_token + row,
                        bad_row);
    return values;
  }

  __device__ void keep(Collective& collective, Row row, int place, const Packet& sent) const {
    if (experts_.replace_input()) send(kept(collective, row) + place, sent);
  }

  __device__ Tile own(Collective& collective, Row row, int tile) const {
    if (!experts_.replace_input()) return plain_.own(collective, row, tile);
    return share_.take(collective, kept(collective, row), tile);
  }

  /// Another thread kept it, perhaps with no barrier since.
  __device__ Packet own(Collective& collective, Row row, int at, int place) const {
    if (!experts_.replace_input()) return plain_.own(collective, row, at, place);
    return take_packet(collective, kept(collective, row) + place);
  }

 private:
  [[nodiscard]] __device__ Packet* kept(const Collective& collective, Row row) const {
    return collective.packets(collective.rank()) +
           (row.place + plan_.slot_row_packets - plan_.piece_packets);
  }

  const Experts& experts_;
  const Plan& plan_;
  const ThreadTiles& share_;
  const ReadInput<ThreadTiles> plain_;
};

/// Calls `visit(packet, value)` across the block's part of a row, and returns its last tile. The
/// caller starts the first, so that it can do so early.
template <class ThreadTiles, class Prologue, class Visit>
__device__ __forceinline__ ThreadTiles::Tile read_row(Collective& collective,
                                                      const ThreadTiles& share,
                                                      const Prologue& prologue, int row,
                                                      typename Prologue::Started started,
                                                      Visit visit) {
  for (int tile = share.first_tile();; started = prologue.start(row, tile += share.tile_step())) {
    const typename ThreadTiles::Tile values = prologue.finish(collective, row, tile, started);
    share.for_packets(tile, [&](int i, int at) { visit(at, values.at[i]); });
    if (share.is_last(tile)) return values;
  }
}

}  // namespace commd::gpu
