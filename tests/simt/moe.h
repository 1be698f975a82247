// The MoE kernels' CUDA source, run on the CPU.
#pragma once

#include "kernels/moe/plan.h"

namespace commd::simt {

/// Like gpu::launch_moe(), and then waits for the kernel. All memory is the host's.
[[gnu::visibility("default")]] void run_moe(const MoeOp& op, const MoePlan& plan, Half half,
                                            const Group& group, const PeerArenas& arenas);

}  // namespace commd::simt
