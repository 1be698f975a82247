// All-reduce buffers. Include commd/commd.h.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "commd/buffer.h"

namespace commd {

/// What all ranks of a buffer agree on.
struct AllReduceSpec {
  int world_size = 1;
  /// With `hidden`, this sizes the memory. A call may have more tokens or another hidden size.
  std::int64_t max_tokens = 0;
  std::int64_t hidden = 0;
  DType dtype = DType::kBFloat16;
  /// Room for allocate(). The default holds four tensors of the largest size and a weight.
  std::optional<std::int64_t> arena_bytes{};
  /// Users other than its creator who may see, join and change the buffer.
  std::vector<std::uint32_t> allowed_uids{};
  /// Algorithm::kAuto is one-shot up to this size of input. The default follows from the bytes that
  /// each algorithm sends; `commctl bench --cutoff` measures it.
  std::optional<std::int64_t> one_shot_max_bytes{};
  /// The ranks lie on this many daemons, in equal runs. It needs JoinOptions::join_token.
  int nodes = 1;
  /// If not, NCCL carries the traffic within a node too. That is so anyway if the GPUs have none.
  bool peer_access = true;
  /// Under daemon launch, two-shot sends its sums by NVLink multicast, if a check allows that.
  bool multicast = false;
};

/// All ranks must pass the same `algorithm` and `sm_budget`.
struct CallOptions {
  void* stream = nullptr;  ///< A cudaStream_t.
  Algorithm algorithm = Algorithm::kAuto;
  /// The most SMs to use. 0 uses half the GPU, which leaves room for a second operation.
  int sm_budget = 0;
  /// Programmatic dependent launch, on sm_90 and later. By default this kernel may start early, and
  /// the next one once every rank's is running. If true, the next one may start at once.
  std::optional<bool> pdl{};
  /// Unless `pdl` is false: this kernel may start early, but the next one waits until it has ended.
  bool holds_next_kernel = false;
};

/// An MoE layer's output before its finalize. With s the FP32 sum, in order, of a token's rows
/// times their weights, the rank's input is round(round(round(s) * scale) + shared).
struct ExpertRows {
  Tensor rows;
  /// [tokens, top_k] int32: each token's rows, where -1 is none. Without it, `rows` holds every
  /// token of one expert after another.
  std::optional<Tensor> row_map{};
  /// Like `row_map`, or else [experts, tokens]; float32 or the rows' dtype.
  std::optional<Tensor> weights{};
  std::optional<Tensor> shared{};  ///< This rank's part of a shared expert's output.
  float scale = 1;
};

using Input = std::variant<Tensor, ExpertRows>;

struct NarrowFormat {
  NormQuantisation format = NormQuantisation::kNone;
  ScaleLayout layout = ScaleLayout::kLinear;  ///< For kFp8Group and kNvFp4.
  int group_size = 128;                       ///< For kFp8Group.
};

/// What a call's scales take. Throws kInvalidArgument if the format cannot have such rows.
COMMD_API std::int64_t scale_bytes(NarrowFormat format, std::int64_t tokens, std::int64_t hidden);

/// Quantises the rounded output of a call's last norm.
struct Quantise {
  NarrowFormat to;
  /// One float32 on the device. kFp8Static needs it, and for kNvFp4 it is 1 by default.
  std::optional<Tensor> factor{};
  Tensor codes;  ///< kByte: [tokens, hidden], or half as wide for kNvFp4.
  /// Any shape of scale_bytes(), and float32 for kFp8Token. kFp8Static has none.
  std::optional<Tensor> scales{};
};

/// An output may be the same memory as `input`, `residual` or ExpertRows::shared.
struct RmsNormOperands {
  Input input;
  std::optional<Tensor> residual;
  Tensor weight;  ///< Of the input's dtype, or float32.
  float eps = 1e-6F;
  std::optional<Tensor> out;  ///< The norm of residual_out. Optional beside `quantise`.
  Tensor residual_out;        ///< The sum plus the residual.
  float weight_bias = 0;      ///< Added to the weight; 1 for Gemma.
  std::optional<Quantise> quantise{};
};

/// From x, the sum or the gathered tokens, with a rounding to the dtype in each step:
///
///   x = post_norm(x)
///   x = x * scales.input, residual = residual * scales.residual
///   residual_out = x + residual
///   out = next_norm(residual_out)
struct SandwichOperands {
  struct Norm {
    std::optional<Tensor> weight{};
    float eps = 1e-6F;
  };
  struct Scales {
    float input = 1;
    float residual = 1;
  };

  Input input;
  std::optional<Tensor> residual{};
  std::optional<Norm> post_norm{};
  std::optional<Scales> scales{};
  std::optional<Norm> next_norm{};
  std::optional<Tensor> out{};  ///< Only with `next_norm`, and then optional beside `quantise`.
  Tensor residual_out;
  float weight_bias = 0;  ///< Added to both weights.
  std::optional<Quantise> quantise{};
};

/// How many tokens each rank has, in rank order. Empty means the same number on each.
using TokenSplit = std::span<const std::int64_t>;

class COMMD_API AllReduceBuffer : public Buffer {
 public:
  using Buffer::Buffer;

  /// `out` gets the sum over the ranks, added in float32 and rank order, and rounded once. It may
  /// be the same memory as `input`.
  void all_reduce(const Tensor& input, const Tensor& out, const CallOptions& options = {});
  /// That sum, then the residual, then an RMS norm of each token.
  void all_reduce_rmsnorm(const RmsNormOperands& operands, const CallOptions& options = {});
  /// That sum, then the steps that SandwichOperands lists.
  void all_reduce_sandwich(const SandwichOperands& operands, const CallOptions& options = {});

  // In these, a tensor of this rank's tokens may be its own slice of a tensor of all tokens.

  /// `out` gets every rank's `input`.
  void all_gather(const Tensor& input, const Tensor& out, TokenSplit counts = {},
                  const CallOptions& options = {});
  /// The input has this rank's tokens, and the other tensors have all.
  void all_gather_sandwich(const SandwichOperands& operands, TokenSplit counts = {},
                           const CallOptions& options = {});
  /// `out` gets this rank's tokens of the sum.
  void reduce_scatter(const Tensor& input, const Tensor& out, TokenSplit counts = {},
                      const CallOptions& options = {});

  /// Later work on the stream starts only once every rank's stream has come here.
  void barrier(const CallOptions& options = {});

  /// As of the latest resize.
  [[nodiscard]] AllReduceSpec spec() const;
};

}  // namespace commd
