// The epilogue with every option: see AllReduceOp. Its norms add up as ResidualRmsNorm's does.
#pragma once

#include "kernels/all_reduce/row_quantiser.cuh"
#include "kernels/all_reduce/row_totals.cuh"

namespace commd::gpu {

/// A thread's part of a row, through several passes. It stays in registers if it is one tile.
template <class Share>
class HeldRow {
  using Tile = Share::Tile;
  static constexpr int kMostPackets = kMaxHidden * 4 / kPacketBytes / kMaxBlockThreads;

 public:
  /// A variable of its own, or `values_` would go to memory with it.
  using Room = Tile[Share::kOneTile ? 1 : kMostPackets / Share::kPackets];

  __device__ HeldRow(const Share& share, Room& room) : share_(share), room_(room) {}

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
  const Share& share_;
  Room& room_;
  Tile values_;
};

/// Out of line, so that kernels share it.
template <class Format, bool kOneTile>
__device__ __noinline__ void poison_normed_row(const AllReduceArgs& args, int row) {
  const Share<Format, Outlined, 1, kOneTile> share(args.plan);
  share.poison(args.op.residual_out, row);
  if (args.op.output != nullptr) share.poison(args.op.output, row);
  if (args.op.quantiser.applies()) RowQuantiser(args, share).poison(row);
}

/// Without kSandwich, the call has no post norm and no scales, and has its last norm. Only with a
/// ragged share may it have odd groups, or weights that are wider than its rows.
template <class Share, bool kSandwich, bool kQuantises>
class FusedNorm {
  using Format = Share::Format;
  using Tile = Share::Tile;
  using Floats = Values<Format>;

 public:
  __device__ FusedNorm(const AllReduceArgs& args, const Share& share)
      : args_(args),
        op_(args.op),
        plan_(args.plan),
        share_(share),
        totals_(args.plan, share),
        quantiser_(args, share) {}

  __device__ void load_early() {
    residual_ = share_.load_addend(op_.residual, share_.first_row(), share_.first_tile());
    if (kEarlyWeights) weights_ = load_weights(first_norm(), share_.first_tile());
  }

  template <class Summed>
  __device__ __forceinline__ bool operator()(Round& round, int row, Summed sum) {
    typename HeldRow<Share>::Room room;
    HeldRow<Share> held(share_, room);
    totals_.begin();
    held.template pass<true>([&](int tile, Tile& values) {
      if (!Share::kOneTile) residual_ = share_.load_addend(op_.residual, row, tile);
      values = sum(tile);
      if (!has_post_norm()) add_residual(row, tile, values);
      totals_.publish_squares(round, tile, values);
    });
    if (!kEarlyWeights) weights_ = load_weights(first_norm(), share_.first_tile());
    Tile next_weights{};
    if (kEarlyWeights && has_post_norm())
      next_weights = load_weights(op_.norm, share_.first_tile());
    totals_.collect(round);
    if (!round.sync()) return false;

    if (has_post_norm()) {
      const float scale = totals_.inverse_rms(op_.post_norm.eps);
      if (has_norm()) totals_.begin(1);
      held.pass([&](int tile, Tile& values) {
        if (!held.is_one_tile()) {
          residual_ = share_.load_addend(op_.residual, row, tile);
          weights_ = load_weights(op_.post_norm, tile);
        }
        normalise(op_.post_norm, scale, tile, values);
        weights_ = kEarlyWeights ? next_weights : load_weights(op_.norm, tile);
        add_residual(row, tile, values);
        if (has_norm()) totals_.publish_squares(round, tile, values);
      });
      if (has_norm() && !meet_for_total(round)) return false;
    }
    return !has_norm() || finish(round, row, held);
  }

  __device__ void pad(int thread, int threads) const {
    if (quantises()) quantiser_.pad(thread, threads);
  }

  __device__ void poison(int row) const { poison_normed_row<Format, Share::kOneTile>(args_, row); }

 private:
  static constexpr bool kEarlyWeights = Share::kOneTile && Share::kPackets == 1;

  [[nodiscard]] __device__ bool has_post_norm() const { return kSandwich && op_.post_norm.applies; }
  [[nodiscard]] __device__ bool has_norm() const { return !kSandwich || op_.norm.applies; }
  [[nodiscard]] __device__ bool quantises() const { return kQuantises && op_.quantiser.applies(); }
  [[nodiscard]] __device__ const Norm& first_norm() const {
    return has_post_norm() ? op_.post_norm : op_.norm;
  }
  static __device__ bool is_wide(const Norm& norm) {
    return Share::kRagged && Format::kPerWord == 2 && norm.weight_dtype == DType::kFloat32;
  }

  /// A barrier after the row's first. A streaming block's helpers do not come to it.
  __device__ bool meet(Round& round) const {
    if (Share::kOneTile) return round.sync();
    Round::sync_some(plan_.threads);
    return true;
  }

  __device__ bool meet_for_total(Round& round) const {
    totals_.collect(round);
    return meet(round);
  }

  /// The last norm, and the quantiser.
  __device__ __forceinline__ bool finish(Round& round, int row, HeldRow<Share>& held) {
    const bool by_row = kQuantises && op_.quantiser.format == NormQuantisation::kFp8Token;
    const bool by_values = Share::kRagged && plan_.odd_groups;
    const float scale = totals_.inverse_rms(op_.norm.eps);
    if (by_row) totals_.begin(has_post_norm() ? 2 : 1);
    held.pass([&](int tile, Tile& values) {
      if (!held.is_one_tile()) weights_ = load_weights(op_.norm, tile);
      normalise(op_.norm, scale, tile, values);
      if (!kQuantises || op_.output != nullptr) share_.store(op_.output, row, tile, values);
      if constexpr (kQuantises) {
#pragma unroll
        for (int i = 0; i < Share::kPackets; ++i) {
          const int at = share_.packet(tile, i);
          if (by_row) {
            totals_.template publish<Largest>(round, at, quantiser_.largest_in(values.at[i]));
          } else if (quantises() && !by_values) {
            quantiser_.by_lanes(row, at, values.at[i]);
          }
        }
      }
    });

    const auto for_packets = [&](auto visit) {
      held.pass([&](int tile, const Tile& values) {
        share_.for_packets(tile, [&](int i, int at) { visit(at, values.at[i]); });
      });
    };
    if constexpr (Share::kRagged) {
      if (by_values) quantiser_.by_values(row, for_packets, [&] { meet(round); });
    }
    if (!by_row) return true;
    if (!meet_for_total(round)) return false;
    const quant::Scale row_scale = quant::row_scale(totals_.template read<Largest>());
    for_packets(
        [&](int at, const Packet& packet) { quantiser_.by_row(row, at, packet, row_scale); });
    return true;
  }

  __device__ void add_residual(int row, int tile, Tile& values) const {
#pragma unroll
    for (int i = 0; i < Share::kPackets; ++i) {
      Packet residual = residual_.at[i];
      if (kSandwich && op_.scaled) {
        values.at[i] = scaled<Format>(values.at[i], op_.input_scale);
        if (op_.residual != nullptr) residual = scaled<Format>(residual, op_.residual_scale);
      }
      values.at[i] = added<Format>(values.at[i], residual);
    }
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

  __device__ void normalise(const Norm& norm, float scale, int tile, Tile& values) const {
    share_.for_packets(tile, [&](int i, int at) {
      Floats row = Floats::of(values.at[i]);
#pragma unroll
      for (float& value : row.at) value = __fmul_rn(value, scale);
      if (!kSandwich || norm.weight != nullptr) {
        Floats weight = Floats::of(weights_.at[i]);
        if (is_wide(norm)) {
#pragma unroll
          for (int half = 0; half < Format::kPerWord; ++half) {
            const Packet wide = share_.template load_common<Float32>(norm.weight, 2 * at + half);
#pragma unroll
            for (int e = 0; e < 4; ++e) weight.at[4 * half + e] = __uint_as_float(wide.words[e]);
          }
        }
        if (op_.weight_bias != 0) {
#pragma unroll
          for (float& value : weight.at) value = __fadd_rn(op_.weight_bias, value);
        }
#pragma unroll
        for (int e = 0; e < Floats::kCount; ++e) row.at[e] = __fmul_rn(row.at[e], weight.at[e]);
      }
      values.at[i] = row.rounded();
    });
  }

  const AllReduceArgs& args_;
  const AllReduceOp& op_;
  const Plan& plan_;
  const Share& share_;
  RowTotals<Share> totals_;
  const RowQuantiser<Share> quantiser_;
  Tile residual_{};
  Tile weights_{};  // Of the next norm to apply.
};

template <class Share>
using QuantisingNorm = FusedNorm<Share, false, true>;
template <class Share>
using SandwichNorm = FusedNorm<Share, true, false>;
template <class Share>
using AnyNorm = FusedNorm<Share, true, true>;

}  // namespace commd::gpu
