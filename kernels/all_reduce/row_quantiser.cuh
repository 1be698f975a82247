// Quantises the packets of a normed row, and stores their codes and scales.
#pragma once

#include <cfloat>
#include <cstdint>

#include "kernels/all_reduce/tile.cuh"
#include "kernels/quant/packets.cuh"

namespace commd::gpu {

template <class ThreadTiles>
class RowQuantiser {
  using Format = ThreadTiles::Format;
  using Tile = ThreadTiles::Tile;
  using Floats = Values<Format>;

 public:
  /// Only after take_turn().
  __device__ RowQuantiser(const AllReduceArgs& args, const ThreadTiles& share)
      : args_(args),
        quantiser_(args.op.quantiser),
        share_(share),
        factor_(quantiser_.factor == nullptr ? 1
                                             : *reinterpret_cast<const float*>(quantiser_.factor)) {
  }

  /// The greatest magnitude, or NaN.
  static __device__ float largest_in(const Packet& packet) {
    std::uint32_t word = 0;
    if constexpr (Format::kPerWord == 2) {
      word = fold_largest(0, packet);
      word = max(word & 0xFFFF, word >> 16);
    } else {
#pragma unroll
      for (const std::uint32_t bits : packet.words) word = max(word, bits & quant::kNan);
    }
    return Floats::of(Packet::filled(word)).at[0];
  }

  /// For one scale, or groups that are runs of lanes. The whole warp calls it.
  __device__ __forceinline__ void by_lanes(int row, int tile, const Tile& packets) const {
    if (quantiser_.format == NormQuantisation::kFp8Static) {
      const float multiplier =
          quant::multiplied_scale(NormQuantisation::kFp8Static, 0, factor_).multiplier;
      store_tile<false>(row, tile, packets,
                        [&](int, float value) { return __fmul_rn(value, multiplier); });
    } else if (!is_fp4()) {
      by_groups<NormQuantisation::kFp8Group>(row, tile, packets);
    } else {
      by_groups<NormQuantisation::kNvFp4>(row, tile, packets);
    }
  }

  /// For kFp8Token. One correction turns a product with the rounded reciprocal into the rounded
  /// quotient (Markstein). The signs are arranged so that a zero keeps its own.
  __device__ __forceinline__ void by_row(int row, int tile, const Tile& packets,
                                         quant::Scale scale) const {
    const float divisor = fminf(float_of(scale.stored), FLT_MAX);
    store_tile<false>(row, tile, packets, [&](int, float value) {
      const float product = __fmul_rn(value, scale.multiplier);
      return __fmaf_rn(-__fmaf_rn(product, divisor, -value), scale.multiplier, product);
    });
    if (tile == 0) reinterpret_cast<std::uint32_t*>(quantiser_.scales)[token(row)] = scale.stored;
  }

  /// For any groups, some at a time. `for_packets(visit)` calls `visit(at, packet)` across the
  /// thread's part of the row, and `meet()` is a barrier of the team, which is alone in its block.
  template <class ForPackets, class Meet>
  __device__ void by_values(int row, ForPackets for_packets, Meet meet) const {
    constexpr int kWindow = 1024;
    __shared__ std::uint32_t largest[kWindow];
    const quant::ScaleGrid& grid = args_.scale_grid;
    const int threads = args_.plan.threads;
    const auto scale_of = [&](int slot) {
      return quant::multiplied_scale(NormQuantisation::kFp8Group, largest[slot], 1);
    };
#pragma unroll 1
    for (int first = 0; first < grid.columns; first += kWindow) {
      const int slots = min(kWindow, grid.columns - first);
      const auto for_values = [&](auto visit) {
        for_packets([&](int at, const Packet& packet) {
          const Floats values = Floats::of(packet);
#pragma unroll 1
          for (int e = 0; e < Floats::kCount; ++e) {
            const int index = at * Floats::kCount + e;
            const int slot = index / quantiser_.group - first;
            if (slot >= 0 && slot < slots) visit(index, slot, values.at[e]);
          }
        });
      };
      for (auto slot = static_cast<int>(threadIdx.x); slot < slots; slot += threads)
        largest[slot] = 0;
      meet();
      for_values([&](int, int slot, float value) {
        atomicMax(&largest[slot], quant::magnitude_bits(value));
      });
      meet();
      for_values([&](int index, int slot, float value) {
        quantiser_.codes[std::int64_t{row} * args_.plan.row_elements + index] =
            static_cast<std::byte>(quant::to_e4m3(__fmul_rn(value, scale_of(slot).multiplier)));
      });
      for (auto slot = static_cast<int>(threadIdx.x); slot < slots; slot += threads)
        grid.store(scales_of(row), first + slot, scale_of(slot).stored);
      meet();
    }
  }

  __device__ void pad(int thread, int threads) const {
    if (quantiser_.first_row + args_.op.tokens == quantiser_.all_rows)
      args_.scale_grid.pad_rows(quantiser_.scales, thread, threads);
  }

  __device__ void poison(int row) const {
    constexpr std::uint32_t kNanBytes = 0xFFFFFFFF;
    share_.for_row_packets(
        [&](int at) { store_codes(is_fp4(), row, at, Packet::filled(kNanBytes)); });
#pragma unroll 1
    for (auto column = static_cast<int>(threadIdx.x); column < args_.scale_grid.columns;
         column += args_.plan.threads) {
      args_.scale_grid.store(scales_of(row), column, kNanBytes);
    }
  }

 private:
  [[nodiscard]] __device__ bool is_fp4() const {
    return quantiser_.format == NormQuantisation::kNvFp4;
  }
  [[nodiscard]] __device__ int token(int row) const { return quantiser_.first_row + row; }
  [[nodiscard]] __device__ std::byte* scales_of(int row) const {
    return quantiser_.scales + args_.scale_grid.row_offset(token(row));
  }

  template <NormQuantisation kFormat>
  __device__ __forceinline__ void by_groups(int row, int tile, const Tile& packets) const {
    const int lanes = static_cast<int>(static_cast<unsigned>(quantiser_.group) / Floats::kCount);
    std::uint32_t largest[ThreadTiles::kPackets];
#pragma unroll
    for (int i = 0; i < ThreadTiles::kPackets; ++i) largest[i] = bits_of(largest_in(packets.at[i]));
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      // Past the group, a lane asks itself.
#pragma unroll
      for (std::uint32_t& bits : largest)
        bits = max(bits, __shfl_xor_sync(~0U, bits, step & (lanes - 1)));
    }
    quant::Scale scales[ThreadTiles::kPackets];
#pragma unroll
    for (int i = 0; i < ThreadTiles::kPackets; ++i)
      scales[i] = quant::multiplied_scale(kFormat, largest[i], factor_);
    store_tile<kFormat == NormQuantisation::kNvFp4>(row, tile, packets, [&](int i, float value) {
      return __fmul_rn(value, scales[i].multiplier);
    });
    if ((tile & (lanes - 1)) != 0) return;
    std::byte* first = scales_of(row);
    share_.for_packets(tile, [&](int i, int at) {
      args_.scale_grid.store(first, at >> (__ffs(lanes) - 1), scales[i].stored);
    });
  }

  /// Casts `scaled(i, value)` for each value of packet i.
  template <bool kFp4, class Scaled>
  __device__ __forceinline__ void store_tile(int row, int tile, const Tile& packets,
                                             Scaled scaled) const {
#pragma unroll
    for (int i = 0; i < ThreadTiles::kPackets; ++i) {
      Floats values = Floats::of(packets.at[i]);
#pragma unroll
      for (float& value : values.at) value = scaled(i, value);
      const Packet codes = kFp4 ? Packet{{e2m1_codes(values.at)}} : e4m3_codes(values.at);
      if (share_.holds(share_.packet(tile, i)))
        store_codes(kFp4, row, share_.packet(tile, i), codes);
    }
  }

  __device__ __forceinline__ void store_codes(bool fp4, int row, int at,
                                              const Packet& codes) const {
    const int first = at * Floats::kCount;
    const int halvings = fp4 ? 1 : 0;
    std::byte* to = quantiser_.codes + std::int64_t{row} * (args_.plan.row_elements >> halvings) +
                    (first >> halvings);
    if constexpr (ThreadTiles::kRagged) {
      store_odd_bytes(to, min(Floats::kCount, args_.plan.row_elements - first) >> halvings, codes);
    } else {
      static_assert(Floats::kCount == kPacketValues);
      fp4 ? ThreadTiles::Access::store_part(to, codes.words[0])
          : ThreadTiles::Access::store_part(to, codes.words[0], codes.words[1]);
    }
  }

  const AllReduceArgs& args_;
  const Quantiser& quantiser_;
  const ThreadTiles& share_;
  const float factor_;
};

}  // namespace commd::gpu
