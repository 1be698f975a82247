// What becomes of a summed row. An epilogue is called by a whole team with `sum(tile)`, which
// waits for that tile of the sum. After the last of those it calls Collective::sync(), only once if
// the block streams, and it returns whether all went well. For a kOneTile share, load_early() comes
// first, and one that kIsBrief leaves the barrier to its caller. Some `threads` threads of the grid
// call pad(), for the outputs that belong to no row.
#pragma once

#include "kernels/all_reduce/row_totals.cuh"

namespace commd::gpu {

template <class ThreadTiles>
class StoreSum {
 public:
  static constexpr bool kIsBrief = true;

  __device__ StoreSum(const AllReduceArgs& args, const ThreadTiles& share)
      : op_(args.op), share_(share) {}

  template <class Summed>
  __device__ __forceinline__ bool operator()(Collective& collective, int row, Summed sum) const {
    for (int tile = share_.first_tile();; tile += share_.tile_step()) {
      share_.store(op_.output, row, tile, sum(tile));
      if (share_.is_last(tile)) return ThreadTiles::kOneTile || collective.sync();
    }
  }

  __device__ void load_early() const {}
  __device__ void pad(int /*thread*/, int /*threads*/) const {}
  __device__ void poison(int row) const { share_.poison(op_.output, row); }

 private:
  const AllReduceOp& op_;
  const ThreadTiles& share_;
};

/// The commonest call, apart from FusedNorm so that it pays for no option.
template <class ThreadTiles>
class ResidualRmsNorm {
  using Format = ThreadTiles::Format;
  using Tile = ThreadTiles::Tile;
  using Floats = Values<Format>;

 public:
  static constexpr bool kIsBrief = false;

  __device__ ResidualRmsNorm(const AllReduceArgs& args, const ThreadTiles& share)
      : op_(args.op), share_(share), totals_(args.plan, share) {}

  __device__ void load_early() {
    early_residual_ = share_.load_addend(op_.residual, share_.first_row(), share_.first_tile());
    if (has_early_weight()) early_weight_ = share_.load(op_.norm.weight, 0, share_.first_tile());
  }

  template <class Summed>
  __device__ __forceinline__ bool operator()(Collective& collective, int row, Summed sum) {
    totals_.begin();
    int tile = share_.first_tile();
    Tile hidden;
    for (;; tile += share_.tile_step()) {
      const Tile residual =
          ThreadTiles::kOneTile ? early_residual_ : share_.load_addend(op_.residual, row, tile);
      hidden = sum(tile);
#pragma unroll
      for (int i = 0; i < ThreadTiles::kPackets; ++i)
        hidden.at[i] = added<Format>(hidden.at[i], residual.at[i]);
      share_.store(op_.residual_out, row, tile, hidden);
      totals_.publish_squares(collective, tile, hidden);
      if (share_.is_last(tile)) break;
    }
    Weights weights = has_early_weight() ? Weights{early_weight_, {}} : load_weights(tile);
    totals_.collect(collective);
    if (!collective.sync()) return false;

    // The last tile is still in registers. Any others are this thread's own stores.
    const float scale = totals_.inverse_rms(op_.norm.eps);
    while (true) {
      share_.store(op_.output, row, tile, normalised(hidden, scale, weights));
      if (ThreadTiles::kNarrow || tile == share_.first_tile()) return true;
      tile -= share_.tile_step();
      hidden = share_.load(op_.residual_out, row, tile);
      weights = load_weights(tile);
    }
  }

  __device__ void pad(int /*thread*/, int /*threads*/) const {}
  __device__ void poison(int row) const {
    share_.poison(op_.output, row);
    share_.poison(op_.residual_out, row);
  }

 private:
  /// FP32 weights for 16-bit data take two packets for each of the row's.
  struct Weights {
    Tile first;
    Tile second;
  };

  [[nodiscard]] __device__ bool wide_weight() const {
    return Format::kPerWord == 2 && op_.norm.weight_dtype == DType::kFloat32;
  }
  [[nodiscard]] __device__ bool has_early_weight() const {
    return ThreadTiles::kOneTile && !ThreadTiles::kRagged && !wide_weight();
  }

  [[nodiscard]] __device__ Weights load_weights(int tile) const {
    Weights weights{};
    share_.for_packets(tile, [&](int i, int at) {
      if (wide_weight()) {
        weights.first.at[i] = share_.template load_common<Float32>(op_.norm.weight, 2 * at);
        weights.second.at[i] = share_.template load_common<Float32>(op_.norm.weight, 2 * at + 1);
      } else {
        weights.first.at[i] = share_.load_common(op_.norm.weight, at);
      }
    });
    return weights;
  }

  [[nodiscard]] __device__ Tile normalised(Tile hidden, float scale, const Weights& weights) const {
#pragma unroll
    for (int i = 0; i < ThreadTiles::kPackets; ++i) {
      Floats values = Floats::of(hidden.at[i]);
      Floats weight = Floats::of(weights.first.at[i]);
#pragma unroll
      for (int e = 0; e < Floats::kCount; ++e) {
        const Packet& wide = e < 4 ? weights.first.at[i] : weights.second.at[i];
        if (wide_weight()) weight.at[e] = __uint_as_float(wide.words[e % 4]);
        values.at[e] = __fmul_rn(__fmul_rn(values.at[e], scale), weight.at[e]);
      }
      hidden.at[i] = values.rounded();
    }
    return hidden;
  }

  const AllReduceOp& op_;
  const ThreadTiles& share_;
  RowTotals<ThreadTiles> totals_;
  Tile early_residual_{};
  Tile early_weight_{};
};

}  // namespace commd::gpu
