// Expert-parallel dispatch and combine. Include commd/commd.h.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "commd/buffer.h"

namespace commd {

/// What all ranks of a buffer agree on. Each rank has consecutive experts, and the first ranks one
/// more if they do not divide evenly.
struct MoeSpec {
  int world_size = 1;
  std::int64_t max_tokens = 0;  ///< The most that one rank dispatches in a call.
  /// With `dtype` and `top_k`, this sizes the memory. A call may have others, if it fits.
  std::int64_t hidden = 0;
  DType dtype = DType::kBFloat16;
  int num_experts = 0;
  int top_k = 0;
  Role role = Role::kMixed;
  /// Room for allocate(). The default holds a flat dispatch's outputs and its combine's input.
  std::optional<std::int64_t> arena_bytes{};
  /// Users other than its creator who may see, join and change the buffer.
  std::vector<std::uint32_t> allowed_uids{};
};

struct MoeOptions {
  void* stream = nullptr;  ///< A cudaStream_t.
  /// The most SMs to use, the same on all ranks. 0 uses at most 32, and at most half the GPU.
  int sm_budget = 0;
  /// Programmatic dependent launch. It takes effect on sm_90 and later.
  bool pdl = false;
  /// Only send. The outputs are valid after receive(), and until then the inputs must not change.
  bool hook = false;
};

/// Where tokens go.
struct Routes {
  Tensor topk_idx;  ///< [tokens, top_k], int32 or int64. -1 chooses nothing.
  /// An int32 vector. If it is there, an id other than -1 stands for expert placement[id].
  std::optional<Tensor> placement{};
};

/// Where a dispatch puts rows. Ranks agree on `layout`, and may differ in the rest.
struct Arrangement {
  Layout layout = Layout::kFlat;
  /// The most tokens that any rank has in this call. By default, the buffer's.
  std::optional<std::int64_t> max_tokens{};
  int alignment = 1;  ///< Of each expert's offset.
  /// For kFlat and kGrouped: how many the outputs have. By default, enough for any routing.
  std::optional<std::int64_t> rows{};
};

/// What a dispatch leaves for its combine. Any number may be in use at once.
struct COMMD_API MoeHandle {
  Tensor words;  ///< The caller's memory, which must stay as it is while the handle is used.
  Arrangement arrangement;
  int rank = 0;
  int world_size = 1;
  int num_experts = 0;
  int top_k = 0;
  int tokens = 0;
  bool has_weights = false;

  // Parts of `words`, in int32.
  [[nodiscard]] Tensor rows_in_use() const;     ///< One number, which counts padding.
  [[nodiscard]] Tensor rank_rows() const;       ///< Tokens received from each rank.
  [[nodiscard]] Tensor rank_tokens() const;     ///< Tokens that each rank had, for anyone.
  [[nodiscard]] Tensor expert_rows() const;     ///< Tokens for each of this rank's experts.
  [[nodiscard]] Tensor expert_offsets() const;  ///< Each one's first row, then the end of the last.
};

struct DispatchInputs {
  Tensor x;
  /// Either of these. With a handle, the routing and the arrangement are that dispatch's.
  std::optional<Routes> routes{};
  std::optional<MoeHandle> handle{};
  std::optional<Tensor> topk_weights{};  ///< [tokens, top_k], float32.
  Arrangement arrangement{};
  Quantisation quantise = Quantisation::kNone;
  std::optional<Tensor> factors{};  ///< A float32 vector, as Quantisation says.
  std::optional<Tensor> scales{};   ///< A row for each token, if `x` is quantised already.
  /// Makes the scales of each run [words, run_rows], in 32-bit words.
  bool column_major_scales = false;
  std::vector<Tensor> extras{};  ///< At most kMaxExtras, each with a row for each token.
};

/// The sizes of a dispatch's outputs.
struct DispatchShape {
  Arrangement arrangement;  ///< With nothing unset.
  std::int64_t run_rows;    ///< kBatched and kRankMajor have runs that start this far apart.
  std::int64_t row_bytes;
  std::int64_t scale_bytes;
  std::int64_t handle_words;
  int top_k;
};

/// Rows that are not in use have ids of -1, weights of 0 and sources of -1. The rest of them is
/// left as it was.
struct DispatchOutputs {
  // Only the bytes of these count, and not their shape or dtype.
  Tensor x;
  std::optional<Tensor> scales{};
  std::vector<Tensor> extras{};
  Tensor handle;
  /// [rows, top_k]. For kFlat, this rank's experts from 0, and -1 for others. For kRankMajor, all.
  std::optional<Tensor> topk_idx{};
  /// [rows, top_k] likewise. For kBatched and kGrouped, a vector of each row's weight.
  std::optional<Tensor> topk_weights{};
  /// An int32 vector: each row's source rank * max_tokens + its token there.
  std::optional<Tensor> sources{};
};

struct CombineOperands {
  Tensor x;  ///< A row for each row of the dispatch. Peers may read it in place in the arena.
  MoeHandle handle;
  Tensor out;
  /// Either of these makes the sum a weighted one.
  std::optional<Tensor> topk_weights{};
  bool use_dispatched_weights = false;
  std::vector<Tensor> biases{};  ///< At most two, like `out`.
  /// With `topk_weights`: the dispatch's ids after any placement, or -1 to leave a choice out.
  std::optional<Tensor> topk_idx{};
};

/// In int32 vectors. A token counts once for a rank or an expert, however often it names it.
struct TokenCounts {
  Tensor per_rank;
  Tensor per_expert;
  std::optional<Tensor> in_rank{};  ///< [tokens, world_size], in bytes of 0 or 1.
};

class COMMD_API MoeBuffer : public Buffer {
 public:
  /// The int32 words that count_rows() takes.
  static constexpr std::int64_t kCountWords = 2 * kMaxExperts + 64;

  using Buffer::Buffer;

  /// Pass its arrangement to the dispatch, in case the buffer grows meanwhile.
  [[nodiscard]] DispatchShape shape_of(const DispatchInputs& inputs) const;

  /// Sends each token, once, to every rank that has one of its experts.
  MoeHandle dispatch(const DispatchInputs& inputs, const DispatchOutputs& outputs,
                     const MoeOptions& options = {});

  /// Sums each token's rows on the rank that it came from: biases first, then a part from each rank
  /// in order, in float32. A part is rounded to the dtype of `x`.
  void combine(const CombineOperands& operands, const MoeOptions& options = {});

  /// Ends a call that was made with MoeOptions::hook. So does the next call, if this is left out.
  void receive(void* stream = nullptr);
  /// Makes `stream` wait for the calls so far. It stands in for a receive() that a later call has
  /// done on another stream.
  void follow(void* stream);

  /// All ranks count what a dispatch would bring them. The result serves only for its counts.
  MoeHandle count_rows(const Routes& routes, const Arrangement& arrangement, const Tensor& words,
                       const MoeOptions& options = {});

  /// Counts what this rank would send. Other ranks need not call it.
  void count_tokens(const Routes& routes, const TokenCounts& counts, void* stream = nullptr);

  /// As of the latest resize.
  [[nodiscard]] MoeSpec spec() const;
};

}  // namespace commd
