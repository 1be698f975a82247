#include "client/api/buffer_impl.h"
#include "commd/commd.h"

namespace commd {
namespace {

template <class... Operands>
void run_all_reduce(const Buffer::Impl& buffer, const client::AllReduceCall& call,
                    const Operands&... operands) {
  buffer.with_rank([&](client::Rank& open) {
    open.call(call.options.stream, [&](const client::AllReduceContext& context) {
      return client::make_op(context, call, operands...);
    });
  });
}

}  // namespace

std::int64_t scale_bytes(NarrowFormat format, std::int64_t tokens, std::int64_t hidden) {
  return client::make_quantiser(format, tokens, hidden).grid(hidden).bytes();
}

void AllReduceBuffer::all_reduce(const Tensor& input, const Tensor& out,
                                 const CallOptions& options) {
  run_all_reduce(impl(), {OpKind::kAllReduce, options}, input, out);
}

void AllReduceBuffer::all_reduce_rmsnorm(const RmsNormOperands& operands,
                                         const CallOptions& options) {
  run_all_reduce(
      impl(), {OpKind::kAllReduceRmsNorm, options},
      SandwichOperands{.input = operands.input,
                       .residual = operands.residual,
                       .next_norm = SandwichOperands::Norm{operands.weight, operands.eps},
                       .out = operands.out,
                       .residual_out = operands.residual_out,
                       .weight_bias = operands.weight_bias,
                       .quantise = operands.quantise});
}

void AllReduceBuffer::all_reduce_sandwich(const SandwichOperands& operands,
                                          const CallOptions& options) {
  run_all_reduce(impl(), {OpKind::kAllReduceSandwich, options}, operands);
}

void AllReduceBuffer::all_gather(const Tensor& input, const Tensor& out, TokenSplit counts,
                                 const CallOptions& options) {
  run_all_reduce(impl(), {OpKind::kAllGather, options, counts}, input, out);
}

void AllReduceBuffer::all_gather_sandwich(const SandwichOperands& operands, TokenSplit counts,
                                          const CallOptions& options) {
  run_all_reduce(impl(), {OpKind::kAllGatherSandwich, options, counts}, operands);
}

void AllReduceBuffer::reduce_scatter(const Tensor& input, const Tensor& out, TokenSplit counts,
                                     const CallOptions& options) {
  run_all_reduce(impl(), {OpKind::kReduceScatter, options, counts}, input, out);
}

void AllReduceBuffer::barrier(const CallOptions& options) {
  run_all_reduce(impl(), {OpKind::kBarrier, options});
}

}  // namespace commd
