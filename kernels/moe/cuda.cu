#include <cuda_runtime.h>

#include "kernels/moe/cuda.h"
#include "kernels/moe/kernel_table.cuh"

namespace commd::gpu {
namespace {

__global__ void __launch_bounds__(kMoeThreads)
    count_tokens(const TokenCountsOp op, const Group group, const Signature signature) {
  __shared__ int counts[kMaxExperts + kMaxWorld];
  const int thread = static_cast<int>(threadIdx.x);
  for (int counter = thread; counter < op.counters(); counter += kMoeThreads) counts[counter] = 0;
  __syncthreads();
  bool failed = false;
  for (int token = thread; !failed && token < op.tokens; token += kMoeThreads) {
    std::int64_t seen = 0;
    failed = !op.count(token, seen, [&](int counter) { atomicAdd(&counts[counter], 1); });
    const Waiter self{group.rank, group.world_size, 0, signature};
    if (failed)
      raise_fault(*group.gate, *group.status, group.rank,
                  self.fault(FaultKind::kBadExpert, only(group.rank), token, seen));
  }
  failed = __syncthreads_or(static_cast<int>(failed)) != 0;
  for (int counter = thread; counter < op.counters(); counter += kMoeThreads)
    op.output(counter) = failed ? 0 : counts[counter];
  if (failed && op.in_rank != nullptr)
    fill_bytes(reinterpret_cast<std::byte*>(op.in_rank), op.tokens * op.world_size, 0, thread,
               kMoeThreads);
}

}  // namespace

bool load_moe_kernels() {
  load_kernel(reinterpret_cast<const void*>(count_tokens));
  load_kernels(kWithoutTokens);
  load_kernels(kCombines<AnyBytes>);
  load_kernels(kCombines<WholePackets>);
  load_kernels(kDispatches<Quantisation::kNone>);
  load_kernels(kDispatches<Quantisation::kFp8Block>);
  return load_kernels(kAnyDispatch);
}

void launch_moe(const MoeOp& op, const MoePlan& plan, Half half, const Group& group,
                const GpuShare& share, const PeerArenas& arenas, Stream stream,
                const Completion& completion) {
  const Release release = choose_release(safe_release(op, share), share, completion);
  const MoeArgs args{{group, op.signature(plan.blocks.value), completion, new_launch_id(),
                      op.bytes(MoeOp::kInput), plan.extent_bytes, release},
                     op,
                     plan,
                     arenas,
                     half};
  check_runtime(launch(kernel_for(op, plan), plan.blocks.value, kMoeThreads, stream,
                       op.programmatic_launch, args),
                "launch the dispatch or combine");
}

void launch_token_counts(const TokenCountsOp& op, const Group& group, Stream stream) {
  count_tokens<<<1, kMoeThreads, 0, stream>>>(op, group, op.signature());
  check_runtime(cudaGetLastError(), "count tokens");
}

}  // namespace commd::gpu
