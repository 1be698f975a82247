#include "client/ops/all_reduce_operands.h"

#include <algorithm>
#include <array>

#include "client/ops/operands.h"
#include "kernels/all_reduce/operands.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::client {
namespace {

/// Fills in an operation, a stage at a time.
class OpBuilder {
 public:
  OpBuilder(const AllReduceContext& context, const AllReduceCall& call)
      : context_(context),
        counts_(call.counts),
        op_{.kind = call.kind,
            .dtype = context.dtype,
            .algorithm = call.options.algorithm,
            .sm_budget = call.options.sm_budget,
            .hidden = 1} {
    set_dependent_launch(op_, call.options);
  }

  void take_input(const Tensor& input) {
    take_dtype(input);
    set_sizes(input.tokens, input.hidden);
    op_.input = rows("input", input, op_.input_range().count);
  }

  /// A dense input without weights tells its token count only through `all_tokens`.
  void take_input(const ExpertRows& input, std::int64_t all_tokens) {
    take_dtype(input.rows);
    Experts& experts = op_.experts;
    experts.scale = input.scale;
    experts.data =
        rows("the tensor of expert rows", input.rows, input.rows.tokens, input.rows.hidden);
    const int row_count =
        checked_size("the number of expert rows", input.rows.tokens, 0, kMaxTokens);
    if (input.row_map) {
      take_map(*input.row_map, row_count, input.rows.hidden);
    } else {
      take_dense(row_count, own_tokens_of(all_tokens), input.rows.hidden);
    }
    const std::int64_t tokens = op_.input_range().count;
    if (input.shared) experts.shared = rows("shared", *input.shared, tokens);
    if (!input.weights) return;
    experts.weight_dtype = input.weights->dtype;
    // With no tokens, any number of experts has no rows.
    const std::int64_t dense_experts = tokens == 0 ? input.weights->tokens : experts.top_k;
    experts.weights = checked_data("the tensor of expert weights", *input.weights, context_.device,
                                   {}, input.row_map ? tokens : dense_experts,
                                   input.row_map ? experts.top_k : tokens);
  }

  void take_output(const Tensor& out) { op_.output = rows("out", out, op_.output_range().count); }

  void take_epilogue(const SandwichOperands& operands) {
    if (operands.residual) op_.residual = rows("residual", *operands.residual, op_.tokens);
    op_.residual_out = rows("residual_out", operands.residual_out, op_.tokens);
    op_.post_norm = norm("the post norm's weight", operands.post_norm);
    op_.norm = norm("weight", operands.next_norm);
    op_.weight_bias = operands.weight_bias;
    if (operands.scales) {
      op_.scaled = true;
      op_.input_scale = operands.scales->input;
      op_.residual_scale = operands.scales->residual;
    }
    if (operands.out && !operands.next_norm)
      fail_invalid("out is given, but there is no next norm");
    if (!operands.out && operands.next_norm && !operands.quantise) fail_invalid("out is missing");
    if (operands.out) take_output(*operands.out);
    if (operands.quantise) take_quantiser(*operands.quantise);
  }

  AllReduceOp finish() {
    validate(op_);
    if (op_.algorithm == Algorithm::kAuto && context_.one_shot_max_bytes && !op_.is_split()) {
      op_.algorithm = op_.tensor_bytes() <= *context_.one_shot_max_bytes ? Algorithm::kOneShot
                                                                         : Algorithm::kTwoShot;
    }
    return op_;
  }

 private:
  /// `tokens` are those of the input.
  void set_sizes(std::int64_t tokens, std::int64_t hidden) {
    op_.hidden = checked_size("hidden size", hidden, 1, kMaxHidden);
    op_.tokens = checked_size("token count", tokens, 0, kMaxTokens);
    if (!op_.is_split()) return;
    const int ranks = context_.world_size;
    if (!counts_.empty() && std::ssize(counts_) != ranks)
      fail_invalid("there are {} counts for {} ranks", counts_.size(), ranks);
    const std::int64_t equal = op_.gathers() ? tokens : equal_share(tokens);
    const int parts = context_.relayed ? Split::kRelayedParts : ranks;
    std::array<int, kMaxRanks> counts{};
    for (int owner = 0; owner < ranks; ++owner) {
      const int beside = Split::kRelayedRank + std::clamp(owner - context_.rank, -1, 1);
      int& count = counts.at(context_.relayed ? beside : owner);
      count += checked_size("a rank's token count", counts_.empty() ? equal : counts_[owner], 0,
                            kMaxRankTokens);
      require_range("the token count of the ranks before or after this one", count, 0,
                    kMaxRankTokens);
    }
    op_.split = Split::of(context_.relayed ? Split::kRelayedRank : context_.rank,
                          std::span(counts).first(parts));
    op_.tokens = op_.split.ends[parts - 1];
    if (op_.input_range().count != tokens) {
      fail_invalid("the input has {} tokens, but {} {}", tokens,
                   op_.gathers() ? "this rank's count is" : "the counts add up to",
                   op_.input_range().count);
    }
  }

  void take_dtype(const Tensor& input) {
    if (context_.any_dtype && is_float(input.dtype)) op_.dtype = input.dtype;
  }

  [[nodiscard]] std::int64_t equal_share(std::int64_t tokens) const {
    if (counts_.empty() && tokens % context_.world_size != 0)
      fail_invalid("{} tokens do not divide among {} ranks; give counts", tokens,
                   context_.world_size);
    return tokens / context_.world_size;
  }

  [[nodiscard]] std::int64_t own_tokens_of(std::int64_t all_tokens) const {
    if (!op_.gathers()) return all_tokens;
    return context_.rank < std::ssize(counts_) ? counts_[context_.rank] : equal_share(all_tokens);
  }

  void take_map(const Tensor& row_map, int row_count, std::int64_t hidden) {
    set_sizes(row_map.tokens, hidden);
    op_.experts.form = Experts::kMapped;
    op_.experts.rows = row_count;
    op_.experts.top_k = checked_size("the width of row_map", row_map.hidden, 0, kMaxExperts);
    op_.experts.row_map = checked_data("row_map", row_map, context_.device, {DType::kInt32},
                                       row_map.tokens, row_map.hidden);
  }

  void take_dense(int row_count, std::int64_t tokens, std::int64_t hidden) {
    set_sizes(tokens, hidden);
    if (tokens == 0 ? row_count != 0 : row_count % tokens != 0) {
      fail_invalid("{} expert rows are not {} tokens for each expert; is row_map missing?",
                   row_count, tokens);
    }
    op_.experts.form = Experts::kDense;
    op_.experts.rows = static_cast<int>(tokens);
    op_.experts.top_k = tokens == 0 ? 0 : row_count / op_.experts.rows;
  }

  void take_quantiser(const Quantise& quantise) {
    Quantiser& quantiser = op_.quantiser;
    quantiser = make_quantiser(quantise.to, op_.tokens, op_.hidden);
    const std::string_view format = name_of(quantiser.format);
    quantiser.codes = checked_data("codes", quantise.codes, context_.device, {DType::kByte},
                                   op_.tokens, quantiser.code_bytes(op_.hidden));
    const bool is_static = quantiser.format == NormQuantisation::kFp8Static;
    if (is_static && !quantise.factor) fail_invalid("{} needs a factor", format);
    if (quantise.factor) {
      if (!is_static && quantiser.format != NormQuantisation::kNvFp4)
        fail_invalid("{} takes no factor", format);
      quantiser.factor =
          checked_data("factor", *quantise.factor, context_.device, {DType::kFloat32}, 1, 1);
    }
    if (is_static == quantise.scales.has_value())
      fail_invalid("{} {} scales", format, is_static ? "has no" : "needs room for its");
    if (quantise.scales) take_scales(*quantise.scales);
  }

  void take_scales(const Tensor& scales) {
    Quantiser& quantiser = op_.quantiser;
    require_device("scales", scales, context_.device);
    if (!quantiser.has_groups() && scales.dtype != DType::kFloat32)
      fail_invalid("scales is {}, but must be float32", name_of(scales.dtype));
    const std::int64_t wanted = quantiser.grid(op_.hidden).bytes();
    if (const std::int64_t bytes = bytes_of(scales); bytes != wanted) {
      fail_invalid("scales has {} bytes, but {} of {} x {} needs {} in this layout", bytes,
                   name_of(quantiser.format), op_.tokens, op_.hidden, wanted);
    }
    quantiser.scales = static_cast<std::byte*>(scales.data);
  }

  [[nodiscard]] Norm norm(const char* name,
                          const std::optional<SandwichOperands::Norm>& given) const {
    if (!given) return {.weight_dtype = op_.dtype};
    if (!given->weight) return {true, op_.dtype, given->eps};
    const DType dtype = given->weight->dtype;
    return {true, dtype, given->eps, data_of(name, *given->weight, 1, op_.hidden)};
  }

  std::byte* rows(const char* name, const Tensor& tensor, std::int64_t tokens,
                  std::optional<std::int64_t> hidden = {}) const {
    require_device(name, tensor, context_.device);
    if (tensor.dtype != op_.dtype) {
      fail_invalid("{} is {}, but the {} is for {}", name, name_of(tensor.dtype),
                   context_.any_dtype ? "call" : "buffer", name_of(op_.dtype));
    }
    return data_of(name, tensor, tokens, hidden.value_or(op_.hidden));
  }

  std::byte* data_of(const char* name, const Tensor& tensor, std::int64_t tokens,
                     std::int64_t hidden) const {
    require_device(name, tensor, context_.device);
    if (tensor.tokens != tokens || tensor.hidden != hidden) {
      fail_invalid("{} is {} x {}, but must be {} x {} to match the {}", name, tensor.tokens,
                   tensor.hidden, tokens, hidden, op_.is_split() ? "ranks' counts" : "input");
    }
    return checked_data(name, tensor, context_.device, {}, tokens, hidden);
  }

  const AllReduceContext& context_;
  const TokenSplit counts_;
  AllReduceOp op_;
};

}  // namespace

AllReduceOp make_op(const AllReduceContext& context, const AllReduceCall& call) {
  return OpBuilder(context, call).finish();
}

AllReduceOp make_op(const AllReduceContext& context, const AllReduceCall& call, const Tensor& input,
                    const Tensor& out) {
  OpBuilder builder(context, call);
  builder.take_input(input);
  builder.take_output(out);
  return builder.finish();
}

AllReduceOp make_op(const AllReduceContext& context, const AllReduceCall& call,
                    const SandwichOperands& operands) {
  OpBuilder builder(context, call);
  if (const auto* experts = std::get_if<ExpertRows>(&operands.input)) {
    builder.take_input(*experts, operands.residual_out.tokens);
  } else {
    builder.take_input(std::get<Tensor>(operands.input));
  }
  builder.take_epilogue(operands);
  return builder.finish();
}

Quantiser make_quantiser(NarrowFormat format, std::int64_t tokens, std::int64_t hidden) {
  Quantiser quantiser{.format = format.format,
                      .layout = format.layout,
                      .all_rows = checked_size("token count", tokens, 0, kMaxTokens)};
  if (!quantiser.applies()) fail_invalid("the quantisation has no format");
  if (format.format == NormQuantisation::kFp8Group) quantiser.group = format.group_size;
  if (format.format == NormQuantisation::kNvFp4) quantiser.group = quant::kNvFp4Values;
  validate_quantiser(quantiser, tokens, checked_size("hidden size", hidden, 1, kMaxHidden));
  return quantiser;
}

}  // namespace commd::client
