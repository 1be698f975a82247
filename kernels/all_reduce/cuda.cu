#include <cuda_runtime.h>

#include <array>

#include "kernels/all_reduce/cuda.h"
#include "kernels/all_reduce/epilogues.cuh"
#include "kernels/all_reduce/kernel_table.cuh"

namespace commd::gpu {
namespace {

/// Indexed by 2 * has_residual + ragged.
template <class Format>
constexpr std::array kPlainOf{
    with_swap<Format, StoreSum>(kAligned<Format, ReadInput, StoreSum>),
    kRagged<Format, Ragged, ReadInput, StoreSum>,
    with_swap<Format, ResidualRmsNorm>(with_narrow<Format, ReadInput, ResidualRmsNorm>()),
    kRagged<Format, Ragged, ReadInput, ResidualRmsNorm>};
/// Indexed by DType.
constexpr std::array kPlain{kPlainOf<BFloat16>, kPlainOf<Float16>, kPlainOf<Float32>};

bool is_usual(const AllReduceOp& op, const Plan& plan) {
  const auto is_wide = [](const Norm& norm) {
    return norm.weight != nullptr && norm.weight_dtype == DType::kFloat32;
  };
  return !is_ragged(op, plan) && !plan.odd_groups && op.dtype != DType::kFloat32 &&
         !is_wide(op.norm) && !is_wide(op.post_norm);
}

Kernel choose_kernel(const AllReduceOp& op, const Plan& plan) {
  if (op.is_split()) return exchange_kernel(op, is_usual(op, plan));
  if (op.has_fused_stages()) return fused_kernel(op, plan, is_usual(op, plan));
  const auto& variants = kPlain.at(static_cast<std::size_t>(op.dtype));
  return variants.at((op.has_residual() ? 2 : 0) + (is_ragged(op, plan) ? 1 : 0)).for_plan(plan);
}

/// It has the call's signature, so that ranks which disagree are told what each has called.
void launch_meeting(const AllReduceArgs& call, const GpuShare& share, Stream stream) {
  const AllReduceOp empty{.programmatic_launch = call.op.programmatic_launch,
                          .hidden = kPacketBytes};
  AllReduceArgs args = make_args(empty, call.collective.group, share, {});
  args.collective.signature = call.collective.signature;
  args.collective.extent_bytes = call.collective.extent_bytes;
  launch_as_planned(choose_kernel(empty, args.plan), args, args.plan, empty, stream);
}

bool try_in_place(const AllReduceArgs& call, const PeerArenas& arenas, Stream stream) {
  const AllReduceOp& op = call.op;
  const Group& group = call.collective.group;
  const std::optional<InPlacePlan> plan = plan_in_place(op, call.plan, group.world_size);
  if (!plan || group.multicast != nullptr || !is_usual(op, call.plan)) return false;
  const auto offer = InputOffer::at(arenas.offset_of(group.rank, op.input, op.input_bytes()));
  const InPlaceKernel kernel = in_place_kernel(op, call.plan);
  if (!offer.is_made() || kernel == nullptr) return false;
  InPlaceArgs args{call, *plan, arenas};
  args.call.input_offer = offer;
  launch_as_planned(kernel, args, call.plan, op, stream);
  return true;
}

}  // namespace

bool load_all_reduce_kernels() {
  bool early = load_fused_kernels();
  early &= load_exchange_kernels();
  early &= load_in_place_kernels();
  for (const auto& variants : kPlain) {
    for (const KernelSet& kernels : variants) early &= kernels.load();
  }
  return early;
}

AllReduceArgs make_args(const AllReduceOp& op, const Group& group, const GpuShare& share,
                        const Completion& completion) {
  const Plan plan = make_plan(op, group, share);
  const Release release = choose_release(op.earliest_release, share, completion);
  return {{group, op.signature(plan.algorithm, grid_code(plan)), completion, new_launch_id(),
           op.input_bytes(), extent_bytes(plan), release},
          plan,
          op,
          op.quantiser.grid(op.hidden)};
}

void launch_all_reduce(const AllReduceOp& op, const Group& group, const GpuShare& share,
                       Stream stream, const Completion& completion, const PeerArenas& arenas) {
  const AllReduceArgs args = make_args(op, group, share, completion);
  if (args.plan.meets_first) launch_meeting(args, share, stream);
  if (!try_in_place(args, arenas, stream))
    launch_as_planned(choose_kernel(op, args.plan), args, args.plan, op, stream);
}

}  // namespace commd::gpu
