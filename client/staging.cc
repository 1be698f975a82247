#include "client/staging.h"

namespace commd::client {

Handoff plan_handoff(const RankMemory& memory, const Capacity& capacity, const AllReduceOp& part,
                     std::int64_t call_tokens) {
  const OperandRegions regions{std::span(memory.staging.base(), capacity.staging_bytes),
                               std::span(memory.arena->mapping().base(), capacity.arena_bytes)};
  const std::int64_t bytes = part.tensor_bytes();
  const auto in_arena = [&](const std::byte* data, std::int64_t size) {
    const auto offset =
        static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(data) -
                                  reinterpret_cast<std::uintptr_t>(regions.arena.data()));
    return offset >= 0 && offset <= capacity.arena_bytes - size;
  };
  std::int64_t reach_bytes = 0;
  const auto staged = [&](std::int64_t offset, std::int64_t size) {
    reach_bytes = std::max(reach_bytes, offset + size);
    return regions.staging.data() + offset;
  };
  const auto stage_in = [&](const std::byte*& operand, std::int64_t size,
                            std::int64_t offset) -> Transfer {
    if (operand == nullptr || bytes == 0 || in_arena(operand, size)) return {};
    std::byte* copy = staged(offset, size);
    return {std::exchange(operand, copy), copy, size};
  };
  const auto stage_out = [&](std::byte*& operand, std::int64_t offset) -> Transfer {
    if (operand == nullptr) return {};
    if (in_arena(operand, bytes)) return {operand, operand, bytes};
    std::byte* copy = staged(offset, bytes);
    return {copy, std::exchange(operand, copy), bytes};
  };

  AllReduceOp posted = part;
  const std::int64_t first = Staging::tensor_offset(0, bytes);
  const std::int64_t second = Staging::tensor_offset(1, bytes);
  Handoff handoff{{},
                  {stage_in(posted.input, bytes, first), stage_in(posted.residual, bytes, second),
                   stage_in(posted.weight, part.weight_bytes(), 0)},
                  {stage_out(posted.output, first), stage_out(posted.residual_out, second)}};
  handoff.post = Post::encode(posted, call_tokens, regions, memory.waits_on_stream);
  handoff.programmatic_launch = part.programmatic_launch;
  handoff.input_bytes = bytes;
  handoff.reach_bytes = reach_bytes;
  return handoff;
}

}  // namespace commd::client
