#pragma once

#include "client/arena.h"
#include "proto/ipc/handoff.h"

namespace commd::client {

/// Plans the handoff of `part`, some rows of a call of `call_tokens`. Operands outside the arena go
/// through its staging area, each output sharing a copy with the input that it may overwrite.
Handoff plan_handoff(const Arena& arena, const AllReduceOp& part, std::int64_t call_tokens,
                     bool wants_wake);

/// Calls `visit(handoff)` for each run of rows that fits in the staging area. Runs do not depend on
/// where the operands lie, because that may differ between ranks.
template <class Visit>
void for_each_handoff(const Arena& arena, const AllReduceOp& op, bool wants_wake, Visit visit) {
  const std::int64_t run = arena.staging().tensor_bytes() / op.row_bytes();
  for (std::int64_t first = 0; first == 0 || first < op.tokens; first += run) {
    visit(plan_handoff(arena, op.rows(first, std::min(run, op.tokens - first)), op.tokens,
                       wants_wake));
  }
}

}  // namespace commd::client
