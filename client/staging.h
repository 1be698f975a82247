#pragma once

#include "client/rank_memory.h"
#include "proto/ipc/handoff.h"

namespace commd::client {

/// Plans the handoff of `part`, some rows of a call of `call_tokens`. Operands outside the arena go
/// through staging, each output sharing a copy with the input that it may overwrite.
Handoff plan_handoff(const RankMemory& memory, const Capacity& capacity, const AllReduceOp& part,
                     std::int64_t call_tokens);

/// It does not depend on where the operands lie, because that may differ between ranks.
inline std::int64_t rows_per_handoff(const Capacity& capacity, const AllReduceOp& op) {
  return Staging::capacity_bytes(capacity.staging_bytes) / op.row_bytes();
}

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
