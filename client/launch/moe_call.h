#pragma once

#include <optional>

#include "client/handoff/handoff.h"
#include "client/memory/rank_memory.h"
#include "kernels/moe/plan.h"

namespace commd::client {

/// All that a launcher needs for an MoE operation, or for either half of it.
struct MoeCall {
  MoeOp op;
  Group group;
  PeerArenas arenas;
  MoePlan plan;
  std::optional<Handoff> handoff;  ///< Under daemon launch.
};

/// For a valid `op`. Throws kInvalidArgument if it does not fit in the buffer.
MoeCall plan_call(const RankMemory& memory, const Capacity& capacity, const MoeOp& op, bool split);

}  // namespace commd::client
