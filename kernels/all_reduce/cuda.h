#pragma once

#include "kernels/all_reduce/op.h"
#include "kernels/all_reduce/plan.h"
#include "kernels/core/arenas.h"
#include "kernels/core/cuda_launch.h"

namespace commd::gpu {

/// Loads every kernel into the current context. True if they can take
/// AllReduceOp::programmatic_launch and may_cluster, which need sm_90.
bool load_all_reduce_kernels();

/// Enqueues a validated `op` on the current context. Workers and the daemon both launch this way.
/// Peers may read a large input where it is, if that is in `arenas`.
void launch_all_reduce(const AllReduceOp& op, const Group& group, const GpuShare& share,
                       Stream stream, const Completion& completion = {},
                       const PeerArenas& arenas = {});

}  // namespace commd::gpu
