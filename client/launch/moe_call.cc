#include "client/launch/moe_call.h"

#include "client/launch/staging.h"
#include "kernels/base/fail.h"
#include "kernels/core/names.h"
#include "kernels/moe/operands.h"

namespace commd::client {
namespace {

RowsInUse rows_in_use(const MoeOp& op, const std::byte* handle) {
  if (!op.moves_tokens()) return {};
  const auto* head = reinterpret_cast<const HandleHead*>(handle);
  const auto* words = reinterpret_cast<const std::int32_t*>(handle);
  if (op.layout == Layout::kRankMajor)
    return {words + op.handle_layout().rank_rows, op.world_size, op.run_rows(), &head->members};
  if (op.layout != Layout::kBatched) return {&head->rows, 1, op.rows, &head->members};
  return {words + op.handle_layout().expert_rows, op.ranges().count(op.rank), op.run_rows(),
          &head->members};
}

Handoff plan_handoff(const RankMemory& memory, const Capacity& capacity, const MoeOp& op) {
  Stager stager(memory, capacity);
  Handoff& handoff = stager.handoff;
  MoeOp posted = op;
  for (int index = 0; index < MoeOp::kOperands; ++index) {
    if (op.at[index] == nullptr) continue;
    const MoeOperand operand = describe_operand(op, index);
    const std::int64_t offset = round_up(handoff.extent_bytes, Staging::kAlignment);
    posted.at[index] = index < MoeOp::kOutput
                           ? stager.stage_in(op.at[index], operand.bytes, offset, operand.row_bytes)
                           : stager.stage_out(op.at[index], operand.bytes, offset,
                                              operand.row_bytes, op.poison(index));
  }
  if (handoff.extent_bytes > capacity.staging_bytes) {
    fail_invalid(
        "under daemon launch, this {} {} needs {} of staging for its tensors outside the arena, "
        "and there is {}; put them in the arena, make them smaller with rows or max_tokens, or "
        "resize the buffer{}",
        name_of(op.layout), name_of(op.kind), human_bytes(handoff.extent_bytes),
        human_bytes(capacity.staging_bytes),
        capacity.shape.role == Role::kDecode ? "" : ", for one to role decode");
  }
  handoff.in_use = rows_in_use(
      op, op.kind == OpKind::kCombine ? op.at[MoeOp::kOldHandle] : posted.at[MoeOp::kHandle]);
  handoff.post = Post::encode(posted, stager.regions, memory.waits_on_stream);
  handoff.input_bytes = op.bytes(MoeOp::kInput);
  return handoff;
}

}  // namespace

MoeCall plan_call(const RankMemory& memory, const Capacity& capacity, const MoeOp& op, bool split) {
  const Group group = memory.group_for(capacity);
  const PeerArenas arenas = memory.arenas_for(capacity);
  if (memory.relay) {
    room_of(*memory.relay, capacity.shape).require_fit(op);
    return {op, group, arenas, plan_records(op), plan_handoff(memory, capacity, op)};
  }
  // The daemon makes its own plan, which needs no more of a slot than this one.
  MoeCall call{op, group, arenas,
               make_plan(op, group, memory.share, arenas, split && memory.is_inline())};
  if (!memory.is_inline()) call.handoff = plan_handoff(memory, capacity, op);
  return call;
}

}  // namespace commd::client
