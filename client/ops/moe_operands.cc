#include "client/ops/moe_operands.h"

#include <algorithm>
#include <tuple>

#include "client/ops/operands.h"
#include "kernels/base/fail.h"
#include "kernels/core/names.h"
#include "kernels/moe/operands.h"

namespace commd::client {
namespace {

constexpr std::initializer_list<DType> kIdTypes{DType::kInt32, DType::kInt64};

/// Fills in an operation from tensors, whose sizes it checks against what it has so far.
class Builder {
 public:
  Builder(const MoeContext& context, const MoeOp& start) : op(start), context_(context) {
    op.rank = context.rank;
    op.world_size = context.world_size;
    op.own_layout = context.any_shape;
  }

  void take(int operand, const std::optional<Tensor>& tensor, std::initializer_list<DType> dtypes,
            std::int64_t rows, std::int64_t columns) {
    if (tensor)
      op.at[operand] = checked_data(describe_operand(op, operand).name, *tensor, context_.device,
                                    dtypes, rows, columns);
  }

  /// For an operand whose shape and dtype are the caller's affair.
  void take_bytes(int operand, const std::optional<Tensor>& tensor) {
    if (!tensor) return;
    const MoeOperand wanted = describe_operand(op, operand);
    if (bytes_of(*tensor) != wanted.bytes)
      fail_invalid("{} is {} x {} {}, but must have {} bytes", wanted.name, tensor->tokens,
                   tensor->hidden, name_of(tensor->dtype), wanted.bytes);
    take(operand, tensor, {}, tensor->tokens, tensor->hidden);
  }

  void take_routes(const Routes& routes, std::int64_t most_tokens) {
    op.experts =
        checked_size("the number of experts",
                     routes.num_experts.value_or(context_.shape.num_experts), 1, kMaxExperts);
    if (!takes_experts(op.experts))
      fail_invalid("the call has {} experts and the buffer {}; resize it, or join with any_shape",
                   op.experts, context_.shape.num_experts);
    op.tokens = checked_size("token count", routes.topk_idx.tokens, 0, kMaxTokens);
    op.top_k = checked_size("top_k", routes.topk_idx.hidden, 1, kMaxTopK);
    op.wide_ids = routes.topk_idx.dtype == DType::kInt64;
    require_capacity(op.tokens, most_tokens, "tokens");
    take(MoeOp::kIds, routes.topk_idx, kIdTypes, op.tokens, op.top_k);
    if (!routes.placement) return;
    op.placement_size =
        checked_size("the length of placement", routes.placement->hidden, 1, kMaxExperts);
    take(MoeOp::kPlacement, routes.placement, {DType::kInt32}, 1, op.placement_size);
  }

  void take_arrangement(const Arrangement& arrangement) {
    op.layout = arrangement.layout;
    op.max_tokens = checked_size(
        "max_tokens", arrangement.max_tokens.value_or(context_.shape.max_tokens), 1, kMaxMoeTokens);
    op.alignment = checked_size("alignment", arrangement.alignment, 1, kMaxAlignment);
    if (op.kind == OpKind::kCountRows) return;
    require_capacity(op.max_tokens, context_.shape.max_tokens, "max_tokens");
    if (op.only_counts()) return;
    op.rows = checked_size("the number of rows", arrangement.rows.value_or(worst_case_rows(op)), 0,
                           HandleLayout::kRepeat - 1);
  }

  void take_handle(const MoeHandle& handle) {
    if (handle.rank != context_.rank || handle.world_size != context_.world_size) {
      fail_invalid("the handle is from rank {} of {}, but this is rank {} of {}", handle.rank,
                   handle.world_size, context_.rank, context_.world_size);
    }
    if (!takes_experts(handle.num_experts))
      fail_invalid("the handle is stale: it is for {} experts, and the buffer has {}",
                   handle.num_experts, context_.shape.num_experts);
    require_range("the handle's slots", handle.slots.value_or(0), 0, kMaxExpertSlots);
    op.experts = handle.groups();
    op.balanced = handle.slots.has_value();
    op.tokens = handle.tokens;
    op.top_k = checked_size("the handle's top_k", handle.top_k, 1, kMaxTopK);
    take_arrangement(handle.arrangement);
  }

  void take_rows(const Tensor& x, std::int64_t rows) {
    op.dtype = x.dtype;
    op.hidden = checked_size("hidden size", x.hidden, 1, kMaxHidden);
    take(MoeOp::kInput, x, {}, rows, op.hidden);
    note_type(0, x);
  }

  void take_side(int plane, std::string_view name, const Tensor& tensor) {
    const int columns = checked_size(name, tensor.hidden, 1, kMaxPlaneBytes);
    op.side_bytes[plane - 1] = columns * static_cast<int>(element_bytes(tensor.dtype));
    take(MoeOp::kInput + plane, tensor, {}, op.tokens, columns);
    note_type(plane, tensor);
  }

  MoeOp finish(const MoeOptions& options) {
    if (options.hook && lends_experts(op.kind)) fail_invalid("{} takes no hook", name_of(op.kind));
    op.sm_budget = options.sm_budget;
    op.shrinks = context_.shrinks && op.layout == Layout::kBatched && op.moves_tokens();
    set_dependent_launch(op, options);
    validate(op);
    return op;
  }

  MoeOp op;

 private:
  void note_type(int plane, const Tensor& tensor) {
    const auto type = static_cast<std::uint8_t>(
        static_cast<int>(tensor.dtype) + (tensor.dtype == DType::kByte ? tensor.byte_type : 0));
    op.plane_types |= std::uint64_t{type} << (8 * plane);
  }

  [[nodiscard]] bool takes_experts(int experts) const {
    return context_.any_shape || experts == context_.shape.num_experts;
  }

  void require_capacity(std::int64_t tokens, std::int64_t most, const char* what) const {
    if (tokens <= most || context_.any_shape) return;
    fail_invalid("{} of {} {} exceeds its capacity of {}; run `commctl resize {} --max-tokens {}`",
                 name_of(op.kind), tokens, what, most, context_.name, tokens);
  }

  const MoeContext& context_;
};

}  // namespace

MoeOp describe_dispatch(const MoeContext& context, const DispatchInputs& inputs, Sizing sizing) {
  Builder call(context, {.quantisation = inputs.quantise,
                         .weighting = inputs.topk_weights ? Weighting::kGiven : Weighting::kNone,
                         .sizing = sizing,
                         .column_major_scales = inputs.column_major_scales});
  const MoeOp& op = call.op;
  if (inputs.routes && !inputs.handle) {
    call.take_routes(*inputs.routes, context.shape.max_tokens);
    call.take_arrangement(inputs.arrangement);
  } else if (inputs.handle && !inputs.routes) {
    call.take_handle(*inputs.handle);
  } else {
    fail_invalid("a dispatch takes either topk_idx or a handle");
  }
  if (inputs.x.tokens != op.tokens) {
    fail_invalid("x has {} tokens, but {} has {} of top {}", inputs.x.tokens,
                 inputs.handle ? "the handle" : "topk_idx", op.tokens, op.top_k);
  }
  call.take_rows(inputs.x, op.tokens);
  if (inputs.scales) call.take_side(1, "scales", *inputs.scales);
  require_range("the number of extras", std::ssize(inputs.extras), 0, kMaxExtras);
  for (int plane = 2; const Tensor& extra : inputs.extras)
    call.take_side(plane++, "an extra", extra);
  validate_sizes(op);

  if (inputs.handle) call.take_bytes(MoeOp::kOldHandle, inputs.handle->words);
  call.take(MoeOp::kWeights, inputs.topk_weights, {DType::kFloat32}, op.tokens, op.top_k);
  if (inputs.factors && op.bytes(MoeOp::kFactors) == 0)
    fail_invalid("quantise {} takes no factors", name_of(op.quantisation));
  call.take(MoeOp::kFactors, inputs.factors, {DType::kFloat32}, 1, op.bytes(MoeOp::kFactors) / 4);
  return op;
}

MoeOp make_dispatch(const MoeContext& context, const DispatchInputs& inputs,
                    const DispatchOutputs& outputs, const MoeOptions& options) {
  Builder call(context, describe_dispatch(context, inputs));
  MoeOp& op = call.op;
  if (outputs.extras.size() != inputs.extras.size())
    fail_invalid("there are {} extras, but outputs for {}", inputs.extras.size(),
                 outputs.extras.size());
  if (outputs.topk_weights && !inputs.topk_weights)
    fail_invalid("out.topk_weights needs topk_weights");
  if (outputs.topk_idx && op.is_expanded())
    fail_invalid("the {} layout gives no topk_idx", name_of(op.layout));
  if (inputs.handle) op.wide_ids = outputs.topk_idx && outputs.topk_idx->dtype == DType::kInt64;

  call.take_bytes(MoeOp::kOutput, outputs.x);
  call.take_bytes(MoeOp::kOutput + 1, outputs.scales);
  for (int plane = 2; const Tensor& extra : outputs.extras)
    call.take_bytes(MoeOp::kOutput + plane++, extra);
  call.take_bytes(MoeOp::kHandle, outputs.handle);
  call.take(MoeOp::kOutIds, outputs.topk_idx, {op.wide_ids ? DType::kInt64 : DType::kInt32},
            op.rows, op.top_k);
  call.take_bytes(MoeOp::kOutWeights, outputs.topk_weights);
  call.take_bytes(MoeOp::kSources, outputs.sources);
  return call.finish(options);
}

MoeOp make_counting_dispatch(const MoeContext& context, const DispatchInputs& inputs,
                             const Tensor& words, const MoeOptions& options) {
  if (inputs.handle) fail_invalid("a dispatch by a handle has its counts already");
  Builder call(context, describe_dispatch(context, inputs, Sizing::kCounting));
  call.take(MoeOp::kHandle, words, {DType::kInt32}, 1, MoeBuffer::kCountWords);
  return call.finish(options);
}

MoeOp as_counted(MoeOp op, const MoeOp& counting) {
  const auto sent = [](const MoeOp& of) {
    return std::tuple(of.signature(0), of.tokens, of.sm_budget, of.plane_types);
  };
  if (sent(op) != sent(counting) || !std::ranges::equal(op.side_bytes, counting.side_bytes) ||
      !std::equal(op.at, op.at + MoeOp::kOutput, counting.at))
    fail_invalid("begin_dispatch() must be followed by a dispatch of the same inputs");
  op.sizing = Sizing::kCounted;
  return op;
}

MoeOp make_combine(const MoeContext& context, const CombineOperands& operands,
                   const MoeOptions& options) {
  Builder call(context, {.kind = OpKind::kCombine});
  MoeOp& op = call.op;
  if (operands.topk_weights) op.weighting = Weighting::kGiven;
  if (operands.use_dispatched_weights) {
    if (operands.topk_weights)
      fail_invalid("give topk_weights or use the dispatched ones, but not both");
    if (!operands.handle.has_weights) fail_invalid("the handle's dispatch had no topk_weights");
    op.weighting = Weighting::kDispatched;
  }
  call.take_handle(operands.handle);
  call.take_rows(operands.x, op.rows);
  validate_sizes(op);
  call.take_bytes(MoeOp::kOldHandle, operands.handle.words);
  call.take(MoeOp::kWeights, operands.topk_weights, {DType::kFloat32}, op.tokens, op.top_k);
  if (operands.topk_idx) {
    if (!operands.topk_weights) fail_invalid("a combine takes topk_idx only with topk_weights");
    if (op.balanced) fail_invalid("the combine of a balanced dispatch takes no topk_idx");
    op.wide_ids = operands.topk_idx->dtype == DType::kInt64;
    call.take(MoeOp::kIds, operands.topk_idx, kIdTypes, op.tokens, op.top_k);
  }
  require_range("the number of biases", std::ssize(operands.biases), 0, 2);
  for (int operand = MoeOp::kInput + 1; const Tensor& bias : operands.biases)
    call.take(operand++, bias, {op.dtype}, op.tokens, op.hidden);
  call.take(MoeOp::kOutput, operands.out, {op.dtype}, op.tokens, op.hidden);
  return call.finish(options);
}

MoeOp make_count_rows(const MoeContext& context, const Routes& routes,
                      const Arrangement& arrangement, const Tensor& words,
                      const MoeOptions& options) {
  Builder call(context, {.kind = OpKind::kCountRows});
  call.take_routes(routes, context.shape.max_tokens);
  call.take_arrangement(arrangement);
  call.take(MoeOp::kHandle, words, {DType::kInt32}, 1, MoeBuffer::kCountWords);
  return call.finish(options);
}

MoeOp describe_balance(const MoeContext& context, const BalanceInputs& inputs) {
  Builder call(context, {.kind = OpKind::kBalance});
  call.op.slots = checked_size("the number of slots", inputs.slots, 0, kMaxExpertSlots);
  call.take_routes(inputs.routes, context.shape.max_tokens);
  call.take_arrangement(inputs.arrangement);
  validate_sizes(call.op);
  return call.op;
}

MoeOp make_balance(const MoeContext& context, const BalanceInputs& inputs,
                   const BalanceOutputs& outputs, const MoeOptions& options) {
  Builder call(context, describe_balance(context, inputs));
  const MoeOp& op = call.op;
  call.take_bytes(MoeOp::kHandle, outputs.handle);
  call.take(MoeOp::kGroups, outputs.groups, {DType::kInt32}, 2, op.experts + op.slots);
  if (op.slots > 0)
    call.take(MoeOp::kSlotExperts, outputs.slot_experts, {DType::kInt32}, 1, op.slots);
  return call.finish(options);
}

MoeOp make_prefetch(const MoeContext& context, const PrefetchOperands& operands,
                    const MoeOptions& options) {
  Builder call(context, {.kind = OpKind::kPrefetch,
                         .experts = context.shape.num_experts,
                         .top_k = 1,
                         .max_tokens = 1});
  MoeOp& op = call.op;
  const Tensor& weights = operands.weights;
  const std::int64_t packet_values = kPacketBytes / element_bytes(weights.dtype);
  if (weights.hidden % packet_values != 0) {
    fail_invalid("an expert's weights are {} {}, which is not a multiple of {} bytes",
                 weights.hidden, name_of(weights.dtype), kPacketBytes);
  }
  op.rows = checked_size("an expert's weights, in units of 16 bytes,",
                         weights.hidden / packet_values, 1, HandleLayout::kRepeat - 1);
  op.slots = checked_size("the number of slots", operands.slots.tokens, 0, kMaxExpertSlots);
  call.take(MoeOp::kInput, weights, {}, op.ranges().most(), weights.hidden);
  call.take(MoeOp::kOutput, operands.slots, {weights.dtype}, op.slots, weights.hidden);
  if (op.slots > 0) call.take(MoeOp::kIds, operands.slot_experts, {DType::kInt32}, 1, op.slots);
  return call.finish(options);
}

TokenCountsOp make_token_counts(const MoeContext& context, const Routes& routes,
                                const TokenCounts& counts) {
  Builder call(context, {.kind = OpKind::kCountTokens});
  const MoeOp& op = call.op;
  call.take_routes(routes, kMaxTokens);
  require_range("token count", op.tokens, 0, kMaxChoices);
  const auto vector = [&](const char* name, const Tensor& tensor, int size) {
    return reinterpret_cast<std::int32_t*>(
        checked_data(name, tensor, context.device, {DType::kInt32}, 1, size));
  };
  std::byte* in_rank = counts.in_rank ? checked_data("in_rank", *counts.in_rank, context.device,
                                                     {DType::kByte}, op.tokens, op.world_size)
                                      : nullptr;
  return {op.expert_ids(),
          op.world_size,
          op.tokens,
          op.top_k,
          vector("per_rank", counts.per_rank, op.world_size),
          vector("per_expert", counts.per_expert, op.experts),
          reinterpret_cast<std::uint8_t*>(in_rank)};
}

}  // namespace commd::client
