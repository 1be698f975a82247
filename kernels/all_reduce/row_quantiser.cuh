// Quantises the packets of a normed row, and stores their codes and scales.
#pragma once

#include <cfloat>
#include <cstdint>

#include "kernels/all_reduce/tile.cuh"
#include "kernels/quant/packets.cuh"

namespace commd::gpu {

template <class Share>
class RowQuantiser {
  using Format = Share::Format;
  using Floats = Values<Format>;

 public:
  /// Only after take_turn().
  __device__ RowQuantiser(const AllReduceArgs& args, const Share& share)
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
  __device__ __forceinline__ void by_lanes(int row, int at, const Packet& packet) const {
    const int lanes = static_cast<int>(static_cast<unsigned>(quantiser_.group) / Floats::kCount);
    std::uint32_t largest = 0;
    if (quantiser_.has_groups()) {
      largest = bits_of(largest_in(packet));
#pragma unroll 1
      for (int step = 1; step < lanes; step *= 2)
        largest = max(largest, __shfl_xor_sync(~0U, largest, step));
    }
    if (!share_.holds(at)) return;
    const quant::Scale scale = quant::multiplied_scale(quantiser_.format, largest, factor_);
    Floats values = Floats::of(packet);
#pragma unroll
    for (float& value : values.at) value = __fmul_rn(value, scale.multiplier);
    store_codes(row, at, is_fp4() ? Packet{{e2m1_codes(values.at)}} : e4m3_codes(values.at));
    if (quantiser_.has_groups() && (at & (lanes - 1)) == 0)
      args_.scale_grid.store(scales_of(row), at >> (__ffs(lanes) - 1), scale.stored);
  }

  /// For kFp8Token. One correction turns a product with the rounded reciprocal into the rounded
  /// quotient (Markstein). The signs are arranged so that a zero keeps its own.
  __device__ __forceinline__ void by_row(int row, int at, const Packet& packet,
                                         quant::Scale scale) const {
    if (!share_.holds(at)) return;
    const float divisor = fminf(float_of(scale.stored), FLT_MAX);
    Floats values = Floats::of(packet);
#pragma unroll
    for (float& value : values.at) {
      const float product = __fmul_rn(value, scale.multiplier);
      value = __fmaf_rn(-__fmaf_rn(product, divisor, -value), scale.multiplier, product);
    }
    store_codes(row, at, e4m3_codes(values.at));
    if (at == 0) reinterpret_cast<std::uint32_t*>(quantiser_.scales)[token(row)] = scale.stored;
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
        codes_of(row)[index] =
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
    share_.for_row_packets([&](int at) { store_codes(row, at, Packet::filled(kNanBytes)); });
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
  [[nodiscard]] __device__ int code_bytes(int values) const { return values >> (is_fp4() ? 1 : 0); }
  [[nodiscard]] __device__ int token(int row) const { return quantiser_.first_row + row; }
  [[nodiscard]] __device__ std::byte* codes_of(int row) const {
    return quantiser_.codes + std::int64_t{row} * code_bytes(args_.plan.row_elements);
  }
  [[nodiscard]] __device__ std::byte* scales_of(int row) const {
    return quantiser_.scales + args_.scale_grid.row_offset(token(row));
  }

  __device__ void store_codes(int row, int at, const Packet& codes) const {
    const int first = at * Floats::kCount;
    std::byte* to = codes_of(row) + code_bytes(first);
    if constexpr (Share::kRagged) {
      store_odd_bytes(to, code_bytes(min(Floats::kCount, args_.plan.row_elements - first)), codes);
    } else {
      static_assert(Floats::kCount == kPacketValues);
      is_fp4() ? Share::Access::store_part(to, codes.words[0])
               : Share::Access::store_part(to, codes.words[0], codes.words[1]);
    }
  }

  const AllReduceArgs& args_;
  const Quantiser& quantiser_;
  const Share& share_;
  const float factor_;
};

}  // namespace commd::gpu
