#include "client/staging.h"

namespace commd::client {

Handoff plan_handoff(const Arena& arena, const AllReduceOp& part, std::int64_t call_tokens,
                     bool wants_wake) {
  const Staging staging = arena.staging();
  const std::int64_t bytes = part.tensor_bytes();
  AllReduceOp posted = part;
  const auto stage_in = [&](const std::byte*& operand, std::int64_t size,
                            std::byte* copy) -> Transfer {
    if (operand == nullptr || bytes == 0 || arena.holds(operand, size)) return {};
    return {std::exchange(operand, copy), copy, size};
  };
  const auto stage_out = [&](std::byte*& operand, std::byte* copy) -> Transfer {
    if (operand == nullptr) return {};
    if (arena.holds(operand, bytes)) return {operand, operand, bytes};
    return {copy, std::exchange(operand, copy), bytes};
  };

  Handoff handoff{{},
                  {stage_in(posted.input, bytes, staging.tensor(0)),
                   stage_in(posted.residual, bytes, staging.tensor(1)),
                   stage_in(posted.weight, part.weight_bytes(), staging.weight())},
                  {stage_out(posted.output, staging.tensor(0)),
                   stage_out(posted.residual_out, staging.tensor(1))}};
  handoff.post = Post::encode(posted, call_tokens, arena.base(), wants_wake);
  return handoff;
}

}  // namespace commd::client
