// Every rank's routing, from which each block works out any token's row on any rank. So no counts
// travel, and the order depends on neither timing nor the grid.
#pragma once

#include "kernels/moe/block.cuh"

namespace commd::gpu {

/// A row, as column-major scales need to know it.
struct RowPlace {
  int row;  ///< -1 if the outputs are too small.
  int in_run;
};

/// A column for each rank and then for each expert, with a bit for each token of each rank.
class RoutingBitmap {
 public:
  /// For all warps but the first, which is busy at the gate. A barrier must follow.
  static __device__ void clear(std::uint32_t (&words)[kBitmapWords], unsigned used_words) {
#pragma unroll 1
    for (unsigned at = threadIdx.x - kWarpSize; at < used_words / 4; at += kEnvoy * kWarpSize)
      reinterpret_cast<Packet*>(words)[at] = {};
  }

  /// No rank has more than `most_tokens`.
  __device__ RoutingBitmap(const MoeArgs& args, std::uint32_t* words, int most_tokens)
      : op_(args.op),
        plan_(args.plan),
        columns_(op_.world_size + op_.experts),
        most_tokens_(most_tokens),
        starts_(reinterpret_cast<int*>(words)),
        words_(words + columns_) {}

  __device__ void add(int source, int token, const SentChoice& choice) const {
    const unsigned bit = source * most_tokens_ + token;
    std::uint32_t* words = words_ + bit / 32 * columns_;
    atomicOr(words + choice.owner, 1U << bit % 32);
    atomicOr(words + op_.world_size + choice.expert, 1U << bit % 32);
  }

  // The rest follow a barrier.

  [[nodiscard]] __device__ bool goes_to(int rank, int source, int token) const {
    const unsigned bit = source * most_tokens_ + token;
    return includes(words_[bit / 32 * columns_ + rank], static_cast<int>(bit % 32));
  }
  [[nodiscard]] __device__ int rank_rows(int rank, int source) const {
    return count(rank, source * most_tokens_, (source + 1) * most_tokens_);
  }
  [[nodiscard]] __device__ int expert_rows(int expert) const {
    return count(op_.world_size + expert, 0, op_.world_size * most_tokens_);
  }

  /// Where the run of an expert starts, if its rank's layout is grouped. The caller fills it in.
  [[nodiscard]] __device__ int& start(int expert) const { return starts_[expert]; }

  /// The row of a token for `expert` on its `owner`, which has `layout`.
  [[nodiscard]] __device__ __forceinline__ RowPlace place(const RowLayout& layout, int owner,
                                                          int expert, int source, int token) const {
    // Ranks agree on whether they have these two.
    const bool by_source = op_.layout == Layout::kRankMajor;
    const bool by_expert = op_.layout == Layout::kBatched;
    const int first_bit = source * most_tokens_;
    int in_run = count(layout.is_expanded() ? op_.world_size + expert : owner,
                       by_source ? first_bit : 0, first_bit + token);
    if (layout.layout == Layout::kGrouped) in_run += start(expert);
    const int run = by_expert ? expert - plan_.ranges.first(owner) : by_source ? source : 0;
    const int row = run * layout.run_rows + in_run;
    return {row < layout.rows ? row : -1, in_run};
  }

 private:
  /// The bits of a column from `begin` to `end`.
  [[nodiscard]] __device__ int count(int column, unsigned begin, int end) const {
    const std::uint32_t* word = words_ + begin / 32 * columns_ + column;
    std::uint32_t wanted = ~0U << begin % 32;
    int count = 0;
#pragma unroll 1
    for (int left = end - static_cast<int>(begin / 32 * 32); left > 0; left -= 32) {
      count += __popc((*word & wanted) << max(32 - left, 0));
      word += columns_;
      wanted = ~0U;
    }
    return count;
  }

  const MoeOp& op_;
  const MoePlan& plan_;
  int columns_;
  int most_tokens_;
  int* starts_;
  std::uint32_t* words_;
};

}  // namespace commd::gpu
