// Every rank's routing, from which each block works out any token's row on any rank. So no counts
// travel, and the order depends on neither timing nor the grid.
#pragma once

#include "kernels/moe/block.cuh"

namespace commd::gpu {

/// A column for each rank and then for each expert, with a bit for each token of each rank.
class RoutingBitmap {
 public:
  /// For all warps but the first, which is busy at the gate. A barrier must follow.
  static __device__ void clear(std::uint32_t (&words)[kBitmapWords]) {
#pragma unroll
    for (int i = 0; i < ceil_div(kBitmapWords / 4, kEnvoy * kWarpSize); ++i) {
      const int at = (i * kEnvoy - 1) * kWarpSize + static_cast<int>(threadIdx.x);
      if (warp() > 0 && at < kBitmapWords / 4) reinterpret_cast<Packet*>(words)[at] = {};
    }
  }

  /// No rank has more than `most_tokens`.
  __device__ RoutingBitmap(const MoeArgs& args, std::uint32_t* words, int most_tokens)
      : op_(args.op),
        plan_(args.plan),
        columns_(op_.world_size + op_.experts),
        most_tokens_(most_tokens),
        starts_(reinterpret_cast<int*>(words)),
        words_(words + columns_) {}

  [[nodiscard]] __device__ int most_tokens() const { return most_tokens_; }

  __device__ void add(int source, int token, int expert) const {
    const int bit = source * most_tokens_ + token;
    std::uint32_t* words = words_ + bit / 32 * columns_;
    atomicOr(words + plan_.owner_of(expert), 1U << bit % 32);
    atomicOr(words + op_.world_size + expert, 1U << bit % 32);
  }

  // The rest follow a barrier.

  [[nodiscard]] __device__ bool goes_to(int rank, int source, int token) const {
    const int bit = source * most_tokens_ + token;
    return includes(words_[bit / 32 * columns_ + rank], bit % 32);
  }
  [[nodiscard]] __device__ int rank_rows(int rank, int source) const {
    return count_before(rank, source + 1, 0) - count_before(rank, source, 0);
  }
  [[nodiscard]] __device__ int expert_rows(int expert) const {
    return count_before(op_.world_size + expert, op_.world_size, 0);
  }

  /// Where the run of an expert starts, if its rank's layout is grouped. The caller fills it in.
  [[nodiscard]] __device__ int& start(int expert) const { return starts_[expert]; }

  /// The row of a token for `expert` on its `owner`, or -1 if the outputs there are too small.
  [[nodiscard]] __device__ __forceinline__ int row_of(const RowLayout& layout, int owner,
                                                      int expert, int source, int token) const {
    int row = count_before(layout.is_expanded() ? op_.world_size + expert : owner, source, token);
    if (layout.layout == Layout::kRankMajor)
      row += source * layout.max_tokens - count_before(owner, source, 0);
    if (layout.layout == Layout::kBatched)
      row += (expert - plan_.ranges.first(owner)) * layout.run_rows(op_.world_size);
    if (layout.layout == Layout::kGrouped) row += start(expert);
    return row < layout.rows ? row : -1;
  }

 private:
  /// The tokens of a column that come before `token` of `source`.
  [[nodiscard]] __device__ int count_before(int column, int source, int token) const {
    const int bit = source * most_tokens_ + token;
    const std::uint32_t* word = words_ + column;
    int count = 0;
#pragma unroll 2
    for (int i = 0; i < bit / 32; ++i, word += columns_) count += __popc(*word);
    return count + (bit % 32 == 0 ? 0 : __popc(*word << (32 - bit % 32)));
  }

  const MoeOp& op_;
  const MoePlan& plan_;
  int columns_;
  int most_tokens_;
  int* starts_;
  std::uint32_t* words_;
};

}  // namespace commd::gpu
