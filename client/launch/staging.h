#pragma once

#include "client/handoff/handoff.h"
#include "client/memory/rank_memory.h"

namespace commd::client {

/// Gathers the copies of a handoff. Operands in the arena need none.
class Stager {
 public:
  Stager(const RankMemory& memory, const Capacity& capacity);

  // These return where the daemon finds the operand. A copy would lie at `offset` in staging.
  std::byte* stage_in(const std::byte* operand, std::int64_t bytes, std::int64_t offset,
                      int row_bytes = 0);
  std::byte* stage_out(std::byte* operand, std::int64_t bytes, std::int64_t offset,
                       int row_bytes = 0, std::uint8_t poison = Transfer().poison);

  /// Whether the daemon cannot reach the operand where it lies.
  [[nodiscard]] bool needs_staging(const std::byte* operand, std::int64_t bytes) const;
  std::byte* reserve(std::int64_t bytes, std::int64_t offset);

  const OperandRegions regions;
  Handoff handoff{};

 private:
  std::byte* place(const std::byte* operand, std::int64_t bytes, std::int64_t offset);
};

/// Plans the handoff of `part`, some rows of a call of `call_tokens`. Operands outside the arena go
/// through staging, each output sharing a copy with the input that it may overwrite.
Handoff plan_handoff(const RankMemory& memory, const Capacity& capacity, const AllReduceOp& part,
                     std::int64_t call_tokens);

/// It depends only on what ranks agree on, and so not on where the operands lie.
std::int64_t rows_per_handoff(const Capacity& capacity, const AllReduceOp& op);

/// Calls `visit(handoff)` for each run of rows that fits in staging.
template <class Visit>
void for_each_handoff(const RankMemory& memory, const Capacity& capacity, const AllReduceOp& op,
                      Visit visit) {
  const std::int64_t run = rows_per_handoff(capacity, op);
  for (std::int64_t first = 0; first == 0 || first < op.tokens; first += run) {
    visit(plan_handoff(memory, capacity, op.rows(first, std::min(run, op.tokens - first)),
                       op.tokens));
  }
}

}  // namespace commd::client
