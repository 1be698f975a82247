#include <cuda_runtime.h>

#include <array>

#include "daemon/linger/usher.cuh"
#include "kernels/all_reduce/epilogues.cuh"
#include "kernels/all_reduce/kernel.cuh"

namespace commd::gpu {
namespace {

struct LingerArgs {
  AllReduceArgs first;
  daemon::LingerTerms terms;
};

/// The block that greets the peers has no row, and so also votes.
template <class Method, class Share, template <class> class Epilogue>
COMMD_ALL_REDUCE_KERNEL all_reduce_lingering(const __grid_constant__ LingerArgs args) {
  const AllReduceArgs& first = args.first;
  take_turn(first.round);
  const Usher usher(first.round, args.terms, blockIdx.x == first.plan.rows && blockIdx.y == 0);
  for (AllReduceArgs call = first;;) {
    Round round = run_one_tile<Method, Share, ReadInput, Epilogue>(first, call, Stay::kManyRounds);
    if (!round.ok() || !usher.admit_next(round)) return usher.leave();
    call.op.input = usher.operand(0);
    call.op.residual = usher.operand(1);
    call.op.norm.weight = usher.operand(2);
    call.op.output = usher.operand(3);
    call.op.residual_out = usher.operand(4);
  }
}

template <class Format, template <class> class Epilogue>
constexpr std::array kForPlans{
    all_reduce_lingering<TwoShot, Share<Format, Aligned, 1, true>, Epilogue>,
    all_reduce_lingering<OneShot, Share<Format, Aligned, 1, true>, Epilogue>,
    all_reduce_lingering<OneShot, Share<Format, Aligned, 2, true>, Epilogue>};

/// Indexed by 2 * DType + has_residual.
constexpr std::array kLingering{kForPlans<BFloat16, StoreSum>, kForPlans<BFloat16, ResidualRmsNorm>,
                                kForPlans<Float16, StoreSum>, kForPlans<Float16, ResidualRmsNorm>};

}  // namespace
}  // namespace commd::gpu

namespace commd::daemon {

void load_lingering_kernels() {
  for (const auto& kernels : gpu::kLingering) gpu::load_kernels(kernels);
}

void launch_lingering(const AllReduceOp& op, const Group& group, const GpuShare& share,
                      gpu::Stream stream, const Completion& completion, const LingerTerms& terms) {
  const gpu::LingerArgs args{gpu::make_args(op, group, share, completion), terms};
  const gpu::Plan& plan = args.first.plan;
  const auto kernel =
      gpu::kLingering.at(2 * static_cast<int>(op.dtype) + (op.has_residual() ? 1 : 0))
          .at(plan.algorithm == Algorithm::kTwoShot ? 0 : plan.only_tile_packets);
  gpu::check_runtime(gpu::launch(kernel, gpu::grid_of(plan), gpu::block_of(plan), stream,
                                 op.programmatic_launch, args),
                     "launch the all-reduce");
}

}  // namespace commd::daemon
