// What becomes of a summed row. An epilogue is called by a whole team with `sum(tile)`, which
// waits for that tile of the sum. It ends in Round::sync(), and returns its result. For a
// kOneTile share, load_early() comes first.
#pragma once

#include "kernels/all_reduce/tile.cuh"

namespace commd::gpu {

template <class Share>
class StoreSum {
 public:
  __device__ StoreSum(const AllReduceArgs& args, const Share& share)
      : op_(args.op), share_(share) {}

  template <class Sum>
  __device__ __forceinline__ bool operator()(Round& round, int row, Sum sum) const {
    for (int tile = share_.first_tile();; tile += share_.tile_step()) {
      share_.store(op_.output, row, tile, sum(tile));
      if (share_.is_last(tile)) return round.sync();
    }
  }

  __device__ void load_early() const {}
  __device__ void poison() const { share_.poison(op_.output); }

 private:
  const AllReduceOp& op_;
  const Share& share_;
};

/// The squares of a row are added in a tree that only its length shapes: a chain within each
/// packet, a butterfly over each 32 packets, then those partials by lane and a last butterfly.
template <class Share>
class ResidualRmsNorm {
  using Format = Share::Format;
  using Tile = Share::Tile;
  using Floats = Values<Format>;
  static constexpr int kMaxPartials = kMaxHidden / Floats::kCount / kWarpSize;

 public:
  __device__ ResidualRmsNorm(const AllReduceArgs& args, const Share& share)
      : op_(args.op), plan_(args.plan), share_(share) {}

  __device__ void load_early() {
    early_residual_ = load_residual(share_.first_row(), share_.first_tile());
    if (has_early_weight()) early_weight_ = share_.load(op_.weight, 0, share_.first_tile());
  }

  template <class Sum>
  __device__ __forceinline__ bool operator()(Round& round, int row, Sum sum) {
    // Rows alternate between two arrays, so one barrier a row keeps writers off the readers' array.
    __shared__ float both_partials[2][kMaxPartials];
    float* partials = both_partials[parity_ ^= 1] + share_.team() * partial_count();

    int tile = share_.first_tile();
    Tile hidden;
    for (;; tile += share_.tile_step()) {
      const Tile residual = Share::kOneTile ? early_residual_ : load_residual(row, tile);
      hidden = sum(tile);
      add(hidden, residual);
      share_.store(op_.residual_out, row, tile, hidden);
      publish_squares(round, hidden, tile, partials);
      if (share_.is_last(tile)) break;
    }
    Weights weights = has_early_weight() ? Weights{early_weight_, {}} : load_weights(tile);
    if (is_split()) collect_squares(round, partials);
    if (!round.sync()) return false;

    // The last tile is still in registers. Any others are this thread's own stores.
    const float scale = inverse_rms(partials);
    while (true) {
      share_.store(op_.output, row, tile, normalised(hidden, scale, weights));
      if (Share::kOneTile || tile == share_.first_tile()) return true;
      tile -= share_.tile_step();
      hidden = share_.load(op_.residual_out, row, tile);
      weights = load_weights(tile);
    }
  }

  __device__ void poison() const {
    share_.poison(op_.output);
    share_.poison(op_.residual_out);
  }

 private:
  /// FP32 weights for 16-bit data take two packets for each of the row's.
  struct Weights {
    Tile first;
    Tile second;
  };

  [[nodiscard]] __device__ bool wide_weight() const {
    return Format::kPerWord == 2 && op_.weight_dtype == DType::kFloat32;
  }
  [[nodiscard]] __device__ bool has_early_weight() const {
    return Share::kOneTile && Share::kPackets == 1 && !wide_weight();
  }
  [[nodiscard]] __device__ bool is_split() const { return Share::kMaySplit && plan_.parts > 1; }
  [[nodiscard]] __device__ int partial_count() const {
    return ceil_div(plan_.row_packets, kWarpSize);
  }

  static __device__ float warp_sum(float value) {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      value = __fadd_rn(value, __shfl_xor_sync(~0U, value, distance));
    }
    return value;
  }

  [[nodiscard]] __device__ Tile load_residual(int row, int tile) const {
    if (op_.residual != nullptr) return share_.load(op_.residual, row, tile);
    Tile identity;
#pragma unroll
    for (Packet& packet : identity.at) packet = Packet::filled(Format::kNegativeZero);
    return identity;
  }

  static __device__ void add(Tile& sum, const Tile& other) {
#pragma unroll
    for (int i = 0; i < Share::kPackets; ++i) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        sum.at[i].words[w] = Format::add(sum.at[i].words[w], other.at[i].words[w]);
      }
    }
  }

  __device__ void publish_squares(Round& round, const Tile& hidden, int tile,
                                  float* partials) const {
    const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
#pragma unroll
    for (int i = 0; i < Share::kPackets; ++i) {
      const int at = share_.packet(tile, i);
      const Floats values = Floats::of(hidden.at[i]);
      float squares = 0;
#pragma unroll
      for (const float value : values.at) squares = __fmaf_rn(value, value, squares);
      if (!share_.holds(at)) squares = 0;
      // Other blocks may share the row, and must not scale it by a sum that has a hole in it.
      squares = warp_sum(round.ok() ? squares : __uint_as_float(kNanWord));
      if (!share_.holds(at - lane)) continue;
      if (!is_split()) {
        if (lane == 0) partials[at / kWarpSize] = squares;
      } else if (lane < plan_.parts) {
        // Arithmetic yields only the canonical NaN, which is not kEmptyWord.
        auto& inbox = round.slot(round.rank()).partials[lane * gridDim.x + blockIdx.x];
        store_shared(inbox[at / kWarpSize], __float_as_uint(squares));
      }
    }
  }

  __device__ void collect_squares(Round& round, float* partials) const {
    if (threadIdx.x >= partial_count()) return;
    std::uint32_t& inbox = round.slot(round.rank()).partials[Round::block()][threadIdx.x];
    std::uint32_t bits = kEmptyWord;
    round.wait([&] { return (bits = load_shared(inbox)) != kEmptyWord; });
    partials[threadIdx.x] = __uint_as_float(bits);
    store_shared(inbox, kEmptyWord);
  }

  [[nodiscard]] __device__ float inverse_rms(const float* partials) const {
    float squares = 0;
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x) % kWarpSize; i < partial_count(); i += kWarpSize) {
      squares = __fadd_rn(squares, partials[i]);
    }
    return rsqrtf(__fmaf_rn(warp_sum(squares), plan_.inverse_row_elements, op_.eps));
  }

  [[nodiscard]] __device__ Weights load_weights(int tile) const {
    Weights weights{};
    share_.for_packets(tile, [&](int i, int at) {
      if (wide_weight()) {
        weights.first.at[i] = share_.template load_common<Float32>(op_.weight, 2 * at);
        weights.second.at[i] = share_.template load_common<Float32>(op_.weight, 2 * at + 1);
      } else {
        weights.first.at[i] = share_.load_common(op_.weight, at);
      }
    });
    return weights;
  }

  [[nodiscard]] __device__ Tile normalised(Tile hidden, float scale, const Weights& weights) const {
#pragma unroll
    for (int i = 0; i < Share::kPackets; ++i) {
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
  const Plan& plan_;
  const Share& share_;
  Tile early_residual_{};
  Tile early_weight_{};
  int parity_ = 0;
};

}  // namespace commd::gpu
