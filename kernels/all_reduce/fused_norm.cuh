// The epilogue with every option: see AllReduceOp. Its norms add up as ResidualRmsNorm's does.
#pragma once

#include "kernels/all_reduce/row_quantiser.cuh"
#include "kernels/all_reduce/row_totals.cuh"

namespace commd::gpu {

/// A thread's part of a row, through several passes. It stays in registers if it is one tile.
template <class ThreadTiles>
class HeldRow {
  using Tile = ThreadTiles::Tile;
  static constexpr int kMostPackets = kMaxHidden * 4 / kPacketBytes / kMaxBlockThreads;

 public:
  /// A variable of its own, or `values_` would go to memory with it.
  using Room = Tile[ThreadTiles::kNarrow ? 1 : kMostPackets / ThreadTiles::kPackets];

  __device__ HeldRow(const ThreadTiles& share, Room& room) : share_(share), room_(room) {}

  [[nodiscard]] __device__ bool is_one_tile() const { return share_.is_last(share_.first_tile()); }

  /// Calls `visit(tile, values)`, which sets or changes the values, for each tile.
  template <bool kIsFirst = false, class Visit>
  __device__ __forceinline__ void pass(Visit visit) {
#pragma unroll 1
    for (int tile = share_.first_tile(), nth = 0;; tile += share_.tile_step(), ++nth) {
      if (!kIsFirst && !is_one_tile()) values_ = room_[nth];
      visit(tile, values_);
      if (!is_one_tile()) room_[nth] = values_;
      if (share_.is_last(tile)) return;
    }
  }

 private:
  const ThreadTiles& share_;
  Room& room_;
  Tile values_;
};

/// Out of line, so that kernels share it.
template <class Format, bool kOneTile>
__device__ __noinline__ void poison_normed_row(const AllReduceArgs& args, int row) {
  const ThreadTiles<Format, Outlined, 1, kOneTile> share(args.plan);
  share.poison(args.op.residual_out, row);
  if (args.op.output != nullptr) share.poison(args.op.output, row);
  if (args.op.quantiser.applies()) RowQuantiser(args, share).poison(row);
}

/// Without kSandwich, the call has no post norm and no scales, and has its last norm. Only with a
/// ragged share may it have odd groups, or weights that are wider than its rows.
template <class ThreadTiles, bool kSandwich, bool kQuantises>
class FusedNorm {
  using Format = ThreadTiles::Format;
  using Tile = ThreadTiles::Tile;
  using Floats = Values<Format>;

 public:
  static constexpr bool kIsBrief = false;

  __device__ FusedNorm(const AllReduceArgs& args, const ThreadTiles& share)
      : args_(args),
        op_(args.op),
        plan_(args.plan),
        share_(share),
        totals_(args.plan, share),
        quantiser_(args, share) {}

  __device__ void load_early() {
    residual_ = swaps_loads()
                    ? load_weights(op_.post_norm, share_.first_tile())
                    : share_.load_addend(op_.residual, share_.first_row(), share_.first_tile());
    if (kEarlyWeights) weights_ = load_weights(first_norm(), share_.first_tile());
  }

  template <class Summed>
  __device__ __forceinline__ bool operator()(Collective& collective, int row, Summed sum) {
    typename HeldRow<ThreadTiles>::Room room;
    HeldRow<ThreadTiles> held(share_, room);
    totals_.begin();
    held.template pass<true>([&](int tile, Tile& values) {
      if (!ThreadTiles::kOneTile) residual_ = share_.load_addend(op_.residual, row, tile);
      values = sum(tile);
      if (!has_post_norm()) add_residual(row, tile, values);
      totals_.publish_squares(collective, tile, values);
    });
    if (swaps_loads()) {
      weights_ = residual_;
      residual_ = share_.load_addend(op_.residual, row, share_.first_tile());
    } else if (!kEarlyWeights) {
      weights_ = load_weights(first_norm(), share_.first_tile());
    }
    Tile next_weights{};
    if (kBothWeights && has_post_norm()) next_weights = load_weights(op_.norm, share_.first_tile());
    totals_.collect(collective);
    if (!collective.sync()) return false;

    if (has_post_norm()) {
      const float scale = totals_.inverse_rms(op_.post_norm.eps);
      if (has_norm()) totals_.begin(1);
      held.pass([&](int tile, Tile& values) {
        if (!held.is_one_tile()) {
          residual_ = share_.load_addend(op_.residual, row, tile);
          weights_ = load_weights(op_.post_norm, tile);
        }
        normalise(op_.post_norm, scale, tile, values);
        weights_ = kBothWeights ? next_weights : load_weights(op_.norm, tile);
        add_residual(row, tile, values);
        if (has_norm()) totals_.publish_squares(collective, tile, values);
      });
      if (has_norm() && !meet_for_total(collective, row)) return false;
    }
    return !has_norm() || finish(collective, row, held);
  }

  __device__ void pad(int thread, int threads) const {
    if (quantises()) quantiser_.pad(thread, threads);
  }

  __device__ void poison(int row) const {
    poison_normed_row<Format, ThreadTiles::kOneTile>(args_, row);
  }

 private:
  // What there are registers for: both norms' weights, and the first's while the sum is awaited.
  static constexpr bool kBothWeights = ThreadTiles::kOneTile && !ThreadTiles::kRagged;
  static constexpr bool kEarlyWeights = kBothWeights && (ThreadTiles::kPackets == 1 || !kSandwich);

  /// Whether the post norm's weights come early in place of the residual, which is needed later.
  [[nodiscard]] __device__ bool swaps_loads() const {
    return kBothWeights && !kEarlyWeights && has_post_norm();
  }

  [[nodiscard]] __device__ bool has_post_norm() const { return kSandwich && op_.post_norm.applies; }
  [[nodiscard]] __device__ bool has_norm() const { return !kSandwich || op_.norm.applies; }
  [[nodiscard]] __device__ bool quantises() const { return kQuantises && op_.quantiser.applies(); }
  [[nodiscard]] __device__ const Norm& first_norm() const {
    return has_post_norm() ? op_.post_norm : op_.norm;
  }
  static __device__ bool is_wide(const Norm& norm) {
    return ThreadTiles::kRagged && Format::kPerWord == 2 && norm.weight_dtype == DType::kFloat32;
  }

  /// A barrier after the row's first. A streaming block's helpers do not come to it.
  __device__ bool meet(Collective& collective, int row) const {
    if (ThreadTiles::kOneTile) return collective.sync();
    share_.sync_holders(row);
    return true;
  }

  __device__ bool meet_for_total(Collective& collective, int row) const {
    totals_.collect(collective);
    return meet(collective, row);
  }

  /// The last norm, and the quantiser.
  __device__ __forceinline__ bool finish(Collective& collective, int row,
                                         HeldRow<ThreadTiles>& held) {
    const bool by_row = kQuantises && op_.quantiser.format == NormQuantisation::kFp8Token;
    const bool by_values = ThreadTiles::kRagged && plan_.odd_groups;
    const float scale = totals_.inverse_rms(op_.norm.eps);
    if (by_row) totals_.begin(has_post_norm() ? 2 : 1);
    held.pass([&](int tile, Tile& values) {
      if (!held.is_one_tile()) weights_ = load_weights(op_.norm, tile);
      normalise(op_.norm, scale, tile, values);
      if (!kQuantises || op_.output != nullptr) share_.store(op_.output, row, tile, values);
      if constexpr (kQuantises) {
        if (by_row) {
          totals_.template publish<Largest>(collective, tile, values,
                                            RowQuantiser<ThreadTiles>::largest_in);
        } else if (quantises() && !by_values) {
          quantiser_.by_lanes(row, tile, values);
        }
      }
    });

    if constexpr (ThreadTiles::kRagged) {
      const auto for_packets = [&](auto visit) {
        held.pass([&](int tile, const Tile& values) {
          share_.for_packets(tile, [&](int i, int at) { visit(at, values.at[i]); });
        });
      };
      if (by_values) quantiser_.by_values(row, for_packets, [&] { meet(collective, row); });
    }
    if (!by_row) return true;
    if (!meet_for_total(collective, row)) return false;
    const quant::Scale row_scale = quant::row_scale(totals_.template read<Largest>());
    held.pass(
        [&](int tile, const Tile& values) { quantiser_.by_row(row, tile, values, row_scale); });
    return true;
  }

  __device__ void add_residual(int row, int tile, Tile& values) const {
    Tile residual = residual_;
    if (kSandwich && op_.scaled) {
      // What stands for a missing residual must keep its sign.
      const float residual_scale = op_.residual == nullptr ? 1 : op_.residual_scale;
#pragma unroll
      for (int i = 0; i < ThreadTiles::kPackets; ++i) {
        values.at[i] = scaled<Format>(values.at[i], op_.input_scale);
        residual.at[i] = scaled<Format>(residual.at[i], residual_scale);
      }
    }
#pragma unroll
    for (int i = 0; i < ThreadTiles::kPackets; ++i)
      values.at[i] = added<Format>(values.at[i], residual.at[i]);
    share_.store(op_.residual_out, row, tile, values);
  }

  /// Wide weights would take too many registers, and are left to normalise().
  [[nodiscard]] __device__ Tile load_weights(const Norm& norm, int tile) const {
    Tile weights{};
    if (norm.weight == nullptr || is_wide(norm)) return weights;
    share_.for_packets(tile,
                       [&](int i, int at) { weights.at[i] = share_.load_common(norm.weight, at); });
    return weights;
  }

  /// Each case runs straight through the tile, since a taken branch costs as much as a packet.
  __device__ void normalise(const Norm& norm, float scale, int tile, Tile& values) const {
    const auto apply = [&](auto weight_of) {
#pragma unroll
      for (int i = 0; i < ThreadTiles::kPackets; ++i) {
        Floats row = Floats::of(values.at[i]);
        const Floats weight = weight_of(i);
#pragma unroll
        for (int e = 0; e < Floats::kCount; ++e)
          row.at[e] = __fmul_rn(__fmul_rn(row.at[e], scale), weight.at[e]);
        values.at[i] = row.rounded();
      }
    };
    if (!ThreadTiles::kRagged && op_.weight_bias == 0 && (!kSandwich || norm.weight != nullptr))
      return apply([&](int i) { return Floats::of(weights_.at[i]); });
    // Missing weights were loaded as zeros. Adding -0 changes nothing.
    const float bias =
        norm.weight == nullptr ? 1 : (op_.weight_bias == 0 ? -0.0F : op_.weight_bias);
    apply([&](int i) {
      Floats weight = Floats::of(weights_.at[i]);
      const int at = share_.packet(tile, i);
      if (is_wide(norm) && norm.weight != nullptr && share_.holds(at)) {
#pragma unroll
        for (int half = 0; half < Format::kPerWord; ++half) {
          const Packet wide = share_.template load_common<Float32>(norm.weight, 2 * at + half);
#pragma unroll
          for (int e = 0; e < 4; ++e) weight.at[4 * half + e] = __uint_as_float(wide.words[e]);
        }
      }
#pragma unroll
      for (float& value : weight.at) value = __fadd_rn(bias, value);
      return weight;
    });
  }

  const AllReduceArgs& args_;
  const AllReduceOp& op_;
  const Plan& plan_;
  const ThreadTiles& share_;
  RowTotals<ThreadTiles> totals_;
  const RowQuantiser<ThreadTiles> quantiser_;
  Tile residual_{};
  Tile weights_{};  // Of the next norm to apply.
};

template <class ThreadTiles>
using QuantisingNorm = FusedNorm<ThreadTiles, false, true>;
template <class ThreadTiles>
using SandwichNorm = FusedNorm<ThreadTiles, true, false>;
template <class ThreadTiles>
using AnyNorm = FusedNorm<ThreadTiles, true, true>;

}  // namespace commd::gpu
