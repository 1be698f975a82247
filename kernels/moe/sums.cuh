// The two sums of a combine, as every transport rounds them.
#pragma once

#include "kernels/moe/block.cuh"

namespace commd::gpu {

/// An empty sum is +0. Any other starts from -0, which keeps the sign of a sum of negative zeros.
template <class Format>
__device__ Values<Format> begin_sum(bool has_terms) {
  return has_terms ? Values<Format>::negative_zero() : Values<Format>{};
}

/// A piece of a rank's part of a token: its rows there, times their weights.
template <class Format>
class PartSum {
 public:
  __device__ explicit PartSum(bool has_rows) {
#pragma unroll
    for (Values<Format>& sum : sums_) sum = begin_sum<Format>(has_rows);
  }

  __device__ __forceinline__ void add(const Piece& row, float weight) {
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i) sums_[i].add(row.packets[i], weight);
  }

  [[nodiscard]] __device__ __forceinline__ Piece rounded() const {
    Piece piece;
#pragma unroll
    for (int i = 0; i < kPieceSweeps; ++i) piece.packets[i] = sums_[i].rounded();
    return piece;
  }

 private:
  Values<Format> sums_[kPieceSweeps];
};

/// The biases of the packet at `offset` in the output, whose row has `left` bytes from there on.
template <class Format, class Rows>
__device__ __forceinline__ Values<Format> begin_total(const MoeOp& op, std::int64_t offset,
                                                      int left, bool has_parts) {
  const bool has_bias = op.at[MoeOp::kInput + 1] != nullptr || op.at[MoeOp::kInput + 2] != nullptr;
  Values<Format> sum = begin_sum<Format>(has_parts || has_bias);
  if (!has_bias) return sum;
#pragma unroll 1
  for (int bias = MoeOp::kInput + 1; bias <= MoeOp::kInput + 2; ++bias) {
    if (op.at[bias] != nullptr) sum.add(Rows::load(op.at[bias] + offset, left));
  }
  return sum;
}

}  // namespace commd::gpu
