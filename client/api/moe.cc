#include "commd/moe.h"

#include "client/api/buffer_impl.h"

namespace commd {
namespace {

using client::MoeContext;
using client::Rank;

Arrangement arrangement_of(const MoeOp& op) {
  return {op.layout, op.max_tokens, op.alignment, op.rows};
}

MoeHandle handle_of(const MoeOp& op, const Tensor& words, bool has_weights) {
  return {words,      arrangement_of(op), op.rank,   op.world_size,
          op.experts, op.top_k,           op.tokens, has_weights};
}

DispatchShape shape_for(const MoeOp& op) {
  return {arrangement_of(op),       op.run_rows(), op.output_bytes(0), op.output_bytes(1),
          op.handle_layout().words, op.top_k};
}

Tensor part_of(const MoeHandle& handle, std::size_t first_word, int count) {
  return {static_cast<std::int32_t*>(handle.words.data) + first_word, DType::kInt32, 1, count,
          handle.words.device};
}

HandleLayout counts_layout(const MoeHandle& handle) {
  return {handle.groups(), handle.world_size, 0, 0};
}

int local_experts(const MoeHandle& handle) {
  return ExpertRanges(handle.groups(), handle.world_size).count(handle.rank);
}

template <class MakeOp>
MoeOp call(const Buffer::Impl& buffer, const MoeOptions& options, MakeOp make_op) {
  return buffer.with_rank([&](Rank& open) { return open.call_moe(options, make_op); });
}

}  // namespace

int MoeHandle::groups() const {
  if (!slots) return num_experts;
  return world_size * BalancedGroups{ExpertRanges(num_experts, world_size).most(), *slots}.each();
}

Tensor MoeHandle::rows_in_use() const { return part_of(*this, offsetof(HandleHead, rows) / 4, 1); }
Tensor MoeHandle::members() const { return part_of(*this, offsetof(HandleHead, members) / 4, 1); }
Tensor MoeHandle::rank_rows() const {
  return part_of(*this, counts_layout(*this).rank_rows, world_size);
}
Tensor MoeHandle::rank_tokens() const {
  return part_of(*this, counts_layout(*this).rank_tokens, world_size);
}
Tensor MoeHandle::expert_rows() const {
  return part_of(*this, counts_layout(*this).expert_rows, local_experts(*this));
}
Tensor MoeHandle::expert_offsets() const {
  return part_of(*this, counts_layout(*this).expert_offsets, local_experts(*this) + 1);
}

DispatchShape MoeBuffer::shape_of(const DispatchInputs& inputs) const {
  return impl().with_rank([&](Rank& open) {
    return open.inspect(
        [&](const MoeContext& context) { return shape_for(describe_dispatch(context, inputs)); });
  });
}

DispatchShape MoeBuffer::shape_of(const BalanceInputs& inputs) const {
  return impl().with_rank([&](Rank& open) {
    return open.inspect(
        [&](const MoeContext& context) { return shape_for(describe_balance(context, inputs)); });
  });
}

MoeHandle MoeBuffer::dispatch(const DispatchInputs& inputs, const DispatchOutputs& outputs,
                              const MoeOptions& options) {
  const MoeOp op = call(impl(), options, [&](const MoeContext& context) {
    return make_dispatch(context, inputs, outputs, options);
  });
  MoeHandle handle = handle_of(op, outputs.handle, inputs.topk_weights.has_value());
  if (inputs.handle) {
    handle.num_experts = inputs.handle->num_experts;
    handle.slots = inputs.handle->slots;
  }
  return handle;
}

MoeHandle MoeBuffer::balance(const BalanceInputs& inputs, const BalanceOutputs& outputs,
                             const MoeOptions& options) {
  const MoeOp op = call(impl(), options, [&](const MoeContext& context) {
    return make_balance(context, inputs, outputs, options);
  });
  MoeHandle handle = handle_of(op, outputs.handle, false);
  handle.slots = op.slots;
  return handle;
}

void MoeBuffer::prefetch(const PrefetchOperands& operands, const MoeOptions& options) {
  call(impl(), options,
       [&](const MoeContext& context) { return make_prefetch(context, operands, options); });
}

std::shared_ptr<std::byte> MoeBuffer::view_peer(int rank, const void* own, std::int64_t bytes) {
  return impl().with_rank([&](Rank& open) { return open.view_peer(rank, own, bytes); });
}

Members MoeBuffer::members() const {
  return impl().with_rank([](Rank& open) { return open.control().members(); });
}

void MoeBuffer::change_members(const std::vector<int>& add, const std::vector<int>& remove,
                               std::optional<double> timeout_s) {
  impl().with_rank([&](Rank& open) { open.control().change_members(add, remove, timeout_s); });
}

void MoeBuffer::readmit(double wait_s) {
  const std::uint64_t wait_ns = client::to_nanoseconds("wait", wait_s);
  if (!impl().is_detached() &&
      impl().with_rank([&](Rank& open) { return open.control().readmit(wait_ns); }))
    return;
  impl().checkpoint_prepare();
  impl().checkpoint_restore({.timeout_s = wait_s});
}

void MoeBuffer::mask(const std::vector<int>& ranks) {
  impl().with_rank([&](Rank& open) { open.control().mask(ranks); });
}

void MoeBuffer::read_mask(const Tensor& masked, void* stream) {
  impl().with_rank([&](Rank& open) { open.read_mask(masked, stream); });
}

void MoeBuffer::replace_tables(const ExpertTables& tables, const ReplicaLists& replicas,
                               void* stream) {
  impl().with_rank([&](Rank& open) { open.replace_tables(tables, replicas, stream); });
}

void MoeBuffer::combine(const CombineOperands& operands, const MoeOptions& options) {
  call(impl(), options,
       [&](const MoeContext& context) { return make_combine(context, operands, options); });
}

void MoeBuffer::receive(void* stream) {
  impl().with_rank([&](Rank& open) { open.receive(stream); });
}

void MoeBuffer::follow(void* stream) {
  impl().with_rank([&](Rank& open) { open.follow(stream); });
}

MoeHandle MoeBuffer::count_rows(const Routes& routes, const Arrangement& arrangement,
                                const Tensor& words, const MoeOptions& options) {
  const MoeOp op = call(impl(), options, [&](const MoeContext& context) {
    return make_count_rows(context, routes, arrangement, words, options);
  });
  return handle_of(op, words, false);
}

MoeHandle MoeBuffer::begin_dispatch(const DispatchInputs& inputs, const Tensor& words,
                                    const MoeOptions& options) {
  const bool splits = counts_within_dispatch();
  MoeOptions first = options;
  first.hook = splits;
  const MoeOp op = call(impl(), first, [&](const MoeContext& context) {
    const MoeOp counting = make_counting_dispatch(context, inputs, words, first);
    return splits ? counting
                  : make_count_rows(context, inputs.routes.value_or(Routes{}), inputs.arrangement,
                                    words, first);
  });
  return handle_of(op, words, false);
}

bool MoeBuffer::counts_within_dispatch() const {
  return impl().with_rank([](Rank& open) { return open.counts_within_dispatch(); });
}

void MoeBuffer::count_tokens(const Routes& routes, const TokenCounts& counts, void* stream) {
  impl().with_rank([&](Rank& open) {
    open.count_tokens(open.inspect([&](const MoeContext& context) {
      return make_token_counts(context, routes, counts);
    }),
                      stream);
  });
}

}  // namespace commd
