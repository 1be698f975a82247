#pragma once

#include "kernels/moe/plan.h"
#include "kernels/moe/token_counts.h"

namespace commd::host {

/// Runs a validated `op` on the calling thread. On failure, poisons the outputs and returns false.
/// Workers and the daemon both run it this way.
bool run_moe(const MoeOp& op, const MoePlan& plan, const Group& group, const PeerArenas& arenas);

void poison_outputs(const MoeOp& op);

/// A bad id fails the buffer, and leaves all outputs zero.
void count_tokens(const TokenCountsOp& op, const Group& group);

}  // namespace commd::host
