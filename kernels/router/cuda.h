#pragma once

#include "kernels/core/cuda_launch.h"
#include "kernels/router/op.h"

namespace commd::gpu {

void load_router_kernel();

/// Enqueues a validated `op` on the current context.
void launch_router(const RouterOp& op, Stream stream);

}  // namespace commd::gpu
