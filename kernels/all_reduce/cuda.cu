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

Kernel choose_kernel(const AllReduceOp& op, const Plan& plan) {
  const bool ragged = is_ragged(op, plan);
  const auto is_wide = [](const Norm& norm) {
    return norm.weight != nullptr && norm.weight_dtype == DType::kFloat32;
  };
  const bool usual = !ragged && !plan.odd_groups && op.dtype != DType::kFloat32 &&
                     !is_wide(op.norm) && !is_wide(op.post_norm);
  if (op.is_split()) return exchange_kernel(op, usual);
  if (op.has_fused_stages()) return fused_kernel(op, plan, usual);
  const auto& variants = kPlain.at(static_cast<std::size_t>(op.dtype));
  return variants.at((op.has_residual() ? 2 : 0) + (ragged ? 1 : 0)).for_plan(plan);
}

}  // namespace

bool load_all_reduce_kernels() {
  bool early = load_fused_kernels();
  early &= load_exchange_kernels();
  for (const auto& variants : kPlain) {
    for (const KernelSet& kernels : variants) early &= kernels.load();
  }
  return early;
}

AllReduceArgs make_args(const AllReduceOp& op, const Group& group, const GpuShare& share,
                        const Completion& completion) {
  const Plan plan = make_plan(op, group, share);
  const Release release =
      choose_release(op.programmatic_launch && !op.holds_next_kernel, share, completion);
  return {{group, op.signature(plan.algorithm, grid_code(plan)), completion, new_launch_id(),
           op.input_bytes(), extent_bytes(plan), release},
          plan,
          op,
          op.quantiser.grid(op.hidden)};
}

void launch_all_reduce(const AllReduceOp& op, const Group& group, const GpuShare& share,
                       Stream stream, const Completion& completion) {
  const AllReduceArgs args = make_args(op, group, share, completion);
  launch_as_planned(choose_kernel(op, args.plan), args, args.plan, op, stream);
}

}  // namespace commd::gpu
