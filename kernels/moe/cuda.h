#pragma once

#include "kernels/core/cuda_launch.h"
#include "kernels/moe/plan.h"
#include "kernels/moe/token_counts.h"

namespace commd::gpu {

/// Loads every kernel into the current context. True if they can take MoeOp::programmatic_launch,
/// which needs sm_90.
bool load_moe_kernels();

/// Enqueues a validated `op`, or one half of it, on the current context. Both halves take the same
/// plan. Workers and the daemon both launch this way.
void launch_moe(const MoeOp& op, const MoePlan& plan, Half half, const Group& group,
                const GpuShare& share, const PeerArenas& arenas, Stream stream,
                const Completion& completion = {});

/// A bad id fails the buffer, and leaves all outputs zero.
void launch_token_counts(const TokenCountsOp& op, const Group& group, Stream stream);

}  // namespace commd::gpu
