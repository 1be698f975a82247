#include "client/staging.h"

namespace commd::client {

Stager::Stager(const RankMemory& memory, const Capacity& capacity)
    : regions{std::span(memory.staging.base(), capacity.staging_bytes),
              std::span(memory.arena->mapping().base(), capacity.arena_bytes)} {}

bool Stager::is_in_arena(const std::byte* operand, std::int64_t bytes) const {
  const auto offset =
      static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(operand) -
                                reinterpret_cast<std::uintptr_t>(regions.arena.data()));
  return offset >= 0 && offset <= std::ssize(regions.arena) - bytes;
}

std::byte* Stager::place(const std::byte* operand, std::int64_t bytes, std::int64_t offset) {
  if (operand == nullptr || bytes == 0 || is_in_arena(operand, bytes))
    return const_cast<std::byte*>(operand);
  handoff.reach_bytes = std::max(handoff.reach_bytes, offset + bytes);
  return regions.staging.data() + offset;
}

std::byte* Stager::stage_in(const std::byte* operand, std::int64_t bytes, std::int64_t offset,
                            int row_bytes) {
  std::byte* placed = place(operand, bytes, offset);
  if (placed != operand) handoff.inputs.add({operand, placed, bytes, row_bytes});
  return placed;
}

std::byte* Stager::stage_out(std::byte* operand, std::int64_t bytes, std::int64_t offset,
                             int row_bytes, std::uint8_t poison) {
  std::byte* placed = place(operand, bytes, offset);
  if (operand != nullptr) handoff.outputs.add({placed, operand, bytes, row_bytes, poison});
  return placed;
}

Handoff plan_handoff(const RankMemory& memory, const Capacity& capacity, const AllReduceOp& part,
                     std::int64_t call_tokens) {
  Stager stager(memory, capacity);
  const std::int64_t bytes = part.tensor_bytes();
  AllReduceOp posted = part;
  const std::int64_t first = Staging::tensor_offset(0, bytes);
  const std::int64_t second = Staging::tensor_offset(1, bytes);
  posted.input = stager.stage_in(part.input, bytes, first);
  posted.residual = stager.stage_in(part.residual, bytes, second);
  posted.weight = stager.stage_in(part.weight, bytes == 0 ? 0 : part.weight_bytes(), 0);
  posted.output = stager.stage_out(part.output, bytes, first);
  posted.residual_out = stager.stage_out(part.residual_out, bytes, second);
  Handoff& handoff = stager.handoff;
  handoff.post = Post::encode(posted, call_tokens, stager.regions, memory.waits_on_stream);
  handoff.programmatic_launch = part.programmatic_launch;
  handoff.input_bytes = bytes;
  return handoff;
}

}  // namespace commd::client
