// clang-format off
#include "tests/simt/intrinsics.h"
// clang-format on

#include "tests/simt/moe.h"

#include "kernels/moe/kernel_table.cuh"

namespace commd::simt {

void run_moe(const MoeOp& op, const MoePlan& plan, Half half, const Group& group,
             const PeerArenas& arenas) {
  static std::atomic<std::uint32_t> launches{0};
  const std::uint32_t launch = ++launches;
  const std::uint64_t launch_id = launch * (gpu::MoeCollective::kBlockCountMask + 1) + 1;
  const gpu::MoeArgs args{{group,
                           op.signature(plan.blocks.value),
                           {},
                           launch_id,
                           op.bytes(MoeOp::kInput),
                           plan.extent_bytes},
                          op,
                          plan,
                          arenas,
                          half};
  const auto is_remote = [&](const void* address) {
    const auto is_in = [&](const std::byte* base, std::int64_t bytes) {
      return address >= base && address < base + bytes;
    };
    for (int peer = 0; peer < group.world_size; ++peer) {
      if (is_in(group.slots + Group::slot_offset(peer, 0), Group::slot_offset(1, 0)) ||
          is_in(arenas.bases[peer], arenas.bytes))
        return peer != group.rank;
    }
    return false;
  };
  const auto kernel = gpu::kernel_for(op, plan);
  run({plan.blocks.value, gpu::kMoeThreads, launch, is_remote, [&] { kernel(args); }});
}

}  // namespace commd::simt
