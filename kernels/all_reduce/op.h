#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "commd/types.h"
#include "kernels/core/release.h"
#include "kernels/core/signature.h"
#include "kernels/quant/normed.h"

namespace commd {

/// round(x * rsqrt(mean(x^2) + eps) * (AllReduceOp::weight_bias + weight)) for each row x.
struct Norm {
  bool applies = false;
  DType weight_dtype = DType::kBFloat16;
  float eps = 0;
  const std::byte* weight = nullptr;  ///< Without one, the last factor is 1.
};

/// MoE finalize, in place of an input. With s the FP32 sum, in order, of a token's rows times their
/// weights, its input is round(round(round(s) * scale) + shared).
struct Experts {
  enum Form : std::uint8_t {
    kNone,
    kMapped,     ///< `row_map` and `weights` are [tokens, top_k]. A row of -1 is skipped.
    kDense,      ///< `data` and `weights` hold `top_k` experts, each with every token.
    kFinalized,  ///< The input holds the result, while a peer's may not.
  };

  Form form = kNone;
  DType weight_dtype = DType::kFloat32;
  int top_k = 0;
  int rows = 0;         ///< Of `data`; for kDense, from one expert to the next.
  int first_token = 0;  ///< Its number in the whole call, for errors.
  float scale = 1;
  const std::byte* data = nullptr;
  const std::byte* row_map = nullptr;
  const std::byte* weights = nullptr;  ///< Optional.
  const std::byte* shared = nullptr;   ///< Optional.

  [[nodiscard]] COMMD_HOST_DEVICE bool replace_input() const {
    return form == kMapped || form == kDense;
  }
  /// Where a token's first choice lies in `row_map` and `weights`, and how far on each next one.
  [[nodiscard]] COMMD_HOST_DEVICE std::int64_t first_choice(std::int64_t token) const {
    return form == kMapped ? token * top_k : token;
  }
  [[nodiscard]] COMMD_HOST_DEVICE int choice_step() const { return form == kMapped ? 1 : rows; }
};

/// Quantises the rounded output of the last norm.
struct Quantiser {
  NormQuantisation format = NormQuantisation::kNone;
  ScaleLayout layout = ScaleLayout::kLinear;
  int group = 0;  ///< How many values share a byte of scale, or 0.
  /// `scales` are those of `all_rows` tokens, of which the operation's start at `first_row`.
  int first_row = 0;
  int all_rows = 0;
  const std::byte* factor = nullptr;  ///< A float. Optional for kNvFp4.
  std::byte* codes = nullptr;
  std::byte* scales = nullptr;

  [[nodiscard]] COMMD_HOST_DEVICE bool applies() const { return format != NormQuantisation::kNone; }
  [[nodiscard]] COMMD_HOST_DEVICE bool has_groups() const {
    return format >= NormQuantisation::kFp8Group;
  }
  [[nodiscard]] std::int64_t code_bytes(std::int64_t values) const {
    return format == NormQuantisation::kNvFp4 ? values / 2 : values;
  }
  [[nodiscard]] quant::ScaleGrid grid(std::int64_t hidden) const {
    const int token_bytes = format == NormQuantisation::kFp8Token ? 4 : 0;
    return {layout, group > 0 ? static_cast<int>(hidden / group) : token_bytes, all_rows};
  }
};

/// Which tokens of a gather or a scatter are whose. Ranks' tokens lie in rank order.
struct Split {
  /// A relayed call knows only the tokens before the rank's, its own, and those after.
  static constexpr int kRelayedParts = 3;
  static constexpr int kRelayedRank = 1;

  int rank = 0;
  int world_size = 0;
  int ends[kMaxRanks] = {};

  /// There are at most kMaxRanks counts, each below 2^24.
  static Split of(int rank, std::span<const int> counts);

  [[nodiscard]] COMMD_HOST_DEVICE int first(int owner) const {
    return owner == 0 ? 0 : ends[owner - 1];
  }
  [[nodiscard]] COMMD_HOST_DEVICE int count(int owner) const { return ends[owner] - first(owner); }
  [[nodiscard]] int most() const;
};

/// One call on an all-reduce buffer. Tensors are contiguous rows of `hidden` values of `dtype`.
///
///   x = round(sum of the ranks' inputs, in FP32 and rank order), or for a gather the owner's input
///
/// kAllReduce, kAllGather and kReduceScatter give x as `output`. The kinds with a residual go on:
///
///   x = post_norm(x)                                                     in a sandwich, optional
///   x = round(x * input_scale), r = round(residual * residual_scale)     likewise
///   residual_out = round(x + r)
///   output = norm(residual_out)                                          optional in a sandwich
struct AllReduceOp {
  OpKind kind = OpKind::kAllReduce;
  DType dtype = DType::kBFloat16;
  Algorithm algorithm = Algorithm::kAuto;
  int sm_budget = 0;  ///< 0 leaves room on the GPU for a second operation.
  bool programmatic_launch = false;
  Release earliest_release = Release::kAtExit;
  bool may_cluster = false;  ///< Set by a launcher whose kernels are for sm_90. Peers cannot tell.
  std::int64_t tokens = 0;   ///< Of all ranks together, in a gather or a scatter.
  std::int64_t hidden = 0;

  const std::byte* input = nullptr;
  const std::byte* residual = nullptr;  ///< Optional.
  std::byte* output = nullptr;          ///< Optional beside a quantiser.
  std::byte* residual_out = nullptr;
  Norm norm{};
  float weight_bias = 0;

  Norm post_norm{};
  bool scaled = false;
  float input_scale = 1;
  float residual_scale = 1;
  Experts experts{};
  Quantiser quantiser{};
  Split split{};

  [[nodiscard]] bool is_sandwich() const {
    return kind == OpKind::kAllReduceSandwich || kind == OpKind::kAllGatherSandwich;
  }
  [[nodiscard]] bool has_residual() const {
    return kind == OpKind::kAllReduceRmsNorm || is_sandwich();
  }
  /// Anything beyond a sum, a residual and a plain norm. Without this, a GPU runs kernels that have
  /// only those.
  [[nodiscard]] bool has_fused_stages() const {
    return is_sandwich() || experts.replace_input() || quantiser.applies() || weight_bias != 0;
  }
  [[nodiscard]] COMMD_HOST_DEVICE bool gathers() const {
    return kind == OpKind::kAllGather || kind == OpKind::kAllGatherSandwich;
  }
  [[nodiscard]] COMMD_HOST_DEVICE bool scatters() const { return kind == OpKind::kReduceScatter; }
  [[nodiscard]] bool is_split() const { return commd::is_split(kind); }
  /// Whose tokens go from one rank to the other.
  [[nodiscard]] COMMD_HOST_DEVICE int owner_between(int sender, int receiver) const {
    return gathers() ? sender : receiver;
  }

  /// The tokens that an operand holds.
  struct Range {
    std::int64_t first;
    std::int64_t count;
  };
  [[nodiscard]] Range input_range() const { return range(gathers()); }
  [[nodiscard]] Range output_range() const { return range(scatters()); }

  [[nodiscard]] std::int64_t row_bytes() const { return hidden * element_bytes(dtype); }
  [[nodiscard]] std::int64_t tensor_bytes() const { return tokens * row_bytes(); }
  [[nodiscard]] std::int64_t input_bytes() const { return input_range().count * row_bytes(); }

  /// The same call on `count` tokens from `first`.
  [[nodiscard]] AllReduceOp rows(std::int64_t first, std::int64_t count) const;

  [[nodiscard]] Stages stages() const {
    return {experts.form != Experts::kNone, quantiser.format, post_norm.applies, scaled,
            is_sandwich() && norm.applies};
  }
  [[nodiscard]] Signature signature(Algorithm chosen, std::uint32_t grid) const;

 private:
  [[nodiscard]] Range range(bool own) const {
    return own ? Range{split.first(split.rank), split.count(split.rank)} : Range{0, tokens};
  }
};

/// The algorithm that runs `op`; never kAuto.
Algorithm choose_algorithm(const AllReduceOp& op, int world_size);

/// The size of each of a rank's two slots, for calls of up to `tensor_bytes`. Larger calls reuse
/// the slot, so it stops growing at Slot::kMaxBytes.
std::int64_t all_reduce_slot_bytes(std::int64_t tensor_bytes, int world_size);

}  // namespace commd
