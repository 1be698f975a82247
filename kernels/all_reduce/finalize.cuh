// MoE finalize, a warp at a time: see Experts. Each lane reads one of a token's choices, and then
// sums one packet of all their rows.
#pragma once

#include <cstdint>

#include "kernels/all_reduce/op.h"
#include "kernels/core/packet.cuh"

namespace commd::gpu {

struct Choice {
  int row = -1;
  /// Not yet widened, so that nothing waits for the load.
  std::uint32_t weight_bits = 0;

  [[nodiscard]] __device__ bool is_bad(const Experts& experts) const {
    return row < -1 || (experts.form == Experts::kMapped && row >= experts.rows);
  }
};

/// This lane's choice, of the warp's from number `first`.
template <class Format>
__device__ Choice read_choice(const Experts& experts, int token, int first) {
  const int nth = first + static_cast<int>(threadIdx.x) % kWarpSize;
  if (nth >= experts.top_k) return {};
  const std::int64_t at = experts.first_choice(token) + nth * experts.choice_step();
  Choice choice{static_cast<int>(at)};
  if (experts.form == Experts::kMapped)
    choice.row = load_sys(reinterpret_cast<const int*>(experts.row_map)[at]);
  if (experts.weights == nullptr) return choice;
  choice.weight_bits = experts.weight_dtype == DType::kFloat32
                           ? reinterpret_cast<const std::uint32_t*>(experts.weights)[at]
                           : reinterpret_cast<const Format::Bits*>(experts.weights)[at];
  return choice;
}

template <class Format>
__device__ float weight_of(const Experts& experts, Choice choice) {
  if (experts.weights == nullptr) return 1;
  if (experts.weight_dtype == DType::kFloat32) return __uint_as_float(choice.weight_bits);
  return Values<Format>::of(Packet::filled(choice.weight_bits)).at[0];
}

/// The routed part of a packet. `choice` is read_choice() from 0. `load(row)` gives this lane's
/// packet of an expert row, or zeros for -1; kBatch of those fly at once. A row that is not there
/// makes the result NaN, and goes to one lane's `bad_row`.
template <class Format, int kBatch, class Load>
__device__ __forceinline__ Packet sum_expert_rows(const Experts& experts, int token, Choice choice,
                                                  int& bad_row, Load load) {
  static_assert(kWarpSize % kBatch == 0);
  Values<Format> sum{};
#pragma unroll 1
  for (int first = 0; first < experts.top_k; first += kBatch) {
    if (first % kWarpSize == 0) {
      if (first > 0) choice = read_choice<Format>(experts, token, first);
      if (choice.is_bad(experts)) bad_row = choice.row;
      if (__any_sync(~0U, choice.is_bad(experts))) return Packet::filled(kNanWord);
    }
    Packet rows[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) rows[k] = load(__shfl_sync(~0U, choice.row, first + k));
    __syncwarp();  // Or the compiler saves registers by adding each row before it loads the next.
    const float weight = choice.row < 0 ? 0 : weight_of<Format>(experts, choice);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) sum.add(rows[k], __shfl_sync(~0U, weight, first + k));
  }
  return scaled<Format>(sum.rounded(), experts.scale);
}

}  // namespace commd::gpu
