#include <cuda_runtime.h>

#include <array>

#include "kernels/all_reduce/cuda.h"
#include "kernels/all_reduce/epilogues.cuh"
#include "kernels/all_reduce/kernel_table.cuh"

namespace commd::gpu {
namespace {

/// Indexed by 2 * has_residual + ragged.
template <class Format>
constexpr std::array kPlainOf{kAligned<Format, ReadInput, StoreSum>,
                              kRagged<Format, Ragged, ReadInput, StoreSum>,
                              with_narrow<Format, ReadInput, ResidualRmsNorm>(),
                              kRagged<Format, Ragged, ReadInput, ResidualRmsNorm>};
/// Indexed by DType.
constexpr std::array kPlain{kPlainOf<BFloat16>, kPlainOf<Float16>, kPlainOf<Float32>};

bool is_ragged(const AllReduceOp& op, const Plan& plan) {
  auto bits = static_cast<std::uintptr_t>(plan.row_elements * element_bytes(op.dtype));
  for (const std::byte* operand : std::initializer_list<const std::byte*>{
           op.input, op.residual, op.norm.weight, op.output, op.residual_out, op.post_norm.weight,
           op.experts.data, op.experts.shared}) {
    bits |= reinterpret_cast<std::uintptr_t>(operand);
  }
  // A packet has half as many bytes of codes.
  bits |= 2 * reinterpret_cast<std::uintptr_t>(op.quantiser.codes);
  return bits % kPacketBytes != 0;
}

Kernel choose_kernel(const AllReduceOp& op, const Plan& plan) {
  const bool ragged = is_ragged(op, plan);
  const auto is_wide = [](const Norm& norm) {
    return norm.weight != nullptr && norm.weight_dtype == DType::kFloat32;
  };
  const bool usual = !ragged && !plan.odd_groups && op.dtype != DType::kFloat32 &&
                     !is_wide(op.norm) && !is_wide(op.post_norm);
  if (op.is_split()) return exchange_kernel(op, usual);
  if (op.is_sandwich() || op.experts.replace_input() || op.quantiser.applies() ||
      op.weight_bias != 0) {
    return fused_kernel(op, plan, usual);
  }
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

void launch_all_reduce(const AllReduceOp& op, const Group& group, const GpuShare& share,
                       Stream stream, const Completion& completion) {
  const Plan plan = make_plan(op, group, share);
  const Release release = choose_release(op.programmatic_launch, share, completion);
  const AllReduceArgs args{{group, op.signature(plan.algorithm, grid_code(plan)), completion,
                            new_badge(), op.input_bytes(), reach_bytes(plan), release},
                           plan,
                           op,
                           op.quantiser.grid(op.hidden)};

  const dim3 grid(plan.block_rows, plan.parts);
  const dim3 block(plan.threads + plan.helper_threads, plan.teams);
  check_runtime(launch(choose_kernel(op, plan), grid, block, stream, op.programmatic_launch, args),
                "launch the all-reduce");
}

}  // namespace commd::gpu
