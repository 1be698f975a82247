#include <array>

#include "kernels/all_reduce/fused_norm.cuh"
#include "kernels/all_reduce/kernel_table.cuh"

namespace commd::gpu {
namespace {

// Every instance costs build time, so only the usual calls have fast ones. Indexed by DType.
constexpr std::array kQuantising{with_narrow<BFloat16, ReadInput, QuantisingNorm>(),
                                 kAligned<Float16, ReadInput, QuantisingNorm>};
constexpr std::array kFinalizing{with_narrow<BFloat16, FinalizeInput, SandwichNorm>(),
                                 kAligned<Float16, FinalizeInput, SandwichNorm>};
constexpr std::array kSandwich{with_narrow<BFloat16, ReadInput, SandwichNorm>(),
                               with_narrow<Float16, ReadInput, SandwichNorm>()};
constexpr std::array kGeneral{kRagged<BFloat16, Outlined, FinalizeInput, AnyNorm>,
                              kRagged<Float16, Outlined, FinalizeInput, AnyNorm>,
                              kRagged<Float32, Outlined, FinalizeInput, AnyNorm>};

const KernelSet& fused_set(const AllReduceOp& op, bool usual) {
  const auto dtype = static_cast<std::size_t>(op.dtype);
  const bool finalizes = op.experts.replace_input();
  if (usual && !op.quantiser.applies()) return (finalizes ? kFinalizing : kSandwich).at(dtype);
  return usual && !finalizes && !op.is_sandwich() ? kQuantising.at(dtype) : kGeneral.at(dtype);
}

}  // namespace

Kernel fused_kernel(const AllReduceOp& op, const Plan& plan, bool usual) {
  return fused_set(op, usual).for_plan(plan);
}

bool load_fused_kernels() {
  bool early = true;
  for (const KernelSet& kernels : kGeneral) early &= kernels.load();
  for (const auto& by_dtype : {kQuantising, kFinalizing, kSandwich}) {
    for (const KernelSet& kernels : by_dtype) early &= kernels.load();
  }
  return early;
}

}  // namespace commd::gpu
