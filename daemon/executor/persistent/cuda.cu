#include <cuda_runtime.h>

#include <array>

#include "daemon/executor/persistent/next_op_vote.cuh"
#include "kernels/all_reduce/epilogues.cuh"
#include "kernels/all_reduce/kernel_table.cuh"

namespace commd::gpu {
namespace {

struct PersistentArgs {
  AllReduceArgs first;
  daemon::PostTemplate expected;
};

/// The block that sends the header has no row, and so also votes.
template <class Method, class ThreadTiles, template <class> class Epilogue>
COMMD_ALL_REDUCE_KERNEL all_reduce_persistent(const __grid_constant__ PersistentArgs args) {
  const AllReduceArgs& first = args.first;
  Siblings::gather();
  take_turn(first.collective);
  const NextOpVote vote(first.collective, args.expected,
                        blockIdx.x == first.plan.rows && blockIdx.y == 0);
  for (AllReduceArgs call = first;;) {
    Collective collective =
        run_one_tile<Method, ThreadTiles, ReadInput, Epilogue>(first, call, Stay::kManyOperations);
    if (!collective.ok() || !vote.admit_next(collective)) break;
    call.op.input = vote.operand(0);
    call.op.residual = vote.operand(1);
    call.op.norm.weight = vote.operand(2);
    call.op.output = vote.operand(3);
    call.op.residual_out = vote.operand(4);
  }
  vote.leave();
  Siblings::outwait();
}

template <class Format, template <class> class Epilogue>
constexpr std::array kForPlans{all_reduce_persistent<TwoShot, OneTile<Format, 1>, Epilogue>,
                               all_reduce_persistent<OneShot, OneTile<Format, 1>, Epilogue>,
                               all_reduce_persistent<OneShot, OneTile<Format, 2>, Epilogue>,
                               all_reduce_persistent<Swap, OneTile<Format, 2>, Epilogue>};

/// In kForPlans.
int index_of(const Plan& plan) {
  if (plan.algorithm == Algorithm::kTwoShot) return 0;
  return plan.only_tile_packets == 2 && plan.has_one_peer ? 3 : plan.only_tile_packets;
}

/// Indexed by 2 * DType + has_residual.
constexpr std::array kLingering{kForPlans<BFloat16, StoreSum>, kForPlans<BFloat16, ResidualRmsNorm>,
                                kForPlans<Float16, StoreSum>, kForPlans<Float16, ResidualRmsNorm>};

}  // namespace
}  // namespace commd::gpu

namespace commd::daemon {

void load_persistent_kernels() {
  for (const auto& kernels : gpu::kLingering) gpu::load_kernels(kernels);
}

void launch_persistent(const AllReduceOp& op, const Group& group, const GpuShare& share,
                       gpu::Stream stream, const Completion& completion,
                       const PostTemplate& expected) {
  const gpu::PersistentArgs args{gpu::make_args(op, group, share, completion), expected};
  const gpu::Plan& plan = args.first.plan;
  const auto kernel =
      gpu::kLingering.at(2 * static_cast<int>(op.dtype) + (op.has_residual() ? 1 : 0))
          .at(gpu::index_of(plan));
  gpu::launch_as_planned(kernel, args, plan, op, stream);
}

}  // namespace commd::daemon
