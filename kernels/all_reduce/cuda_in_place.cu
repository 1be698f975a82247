#include <array>

#include "kernels/all_reduce/epilogues.cuh"
#include "kernels/all_reduce/fused_norm.cuh"
#include "kernels/all_reduce/in_place.cuh"
#include "kernels/all_reduce/kernel_table.cuh"

namespace commd::gpu {
namespace {

/// By the way in which they push otherwise: two-shot for any rows, two-shot for rows of one tile,
/// and one-shot between two ranks for rows of one tile.
template <class Format, template <class> class Epilogue, class Pair = Swap>
constexpr std::array kKernels{all_reduce_in_place<TwoShot, AlignedStream<Format>, Epilogue>,
                              all_reduce_in_place<TwoShot, NarrowStream<Format>, Epilogue>,
                              all_reduce_in_place<Pair, NarrowStream<Format>, Epilogue>};

// Indexed by DType.
constexpr std::array kSums{kKernels<BFloat16, StoreSum>, kKernels<Float16, StoreSum>};
constexpr std::array kNorms{kKernels<BFloat16, ResidualRmsNorm>,
                            kKernels<Float16, ResidualRmsNorm>};
/// For bfloat16, without a sandwich and with one.
constexpr std::array kFused{kKernels<BFloat16, QuantisingNorm, OneShot>,
                            kKernels<BFloat16, SandwichNorm, OneShot>};

}  // namespace

InPlaceKernel in_place_kernel(const AllReduceOp& op, const Plan& plan) {
  const bool narrow = plan.row_packets <= kStreamTilePackets * plan.threads;
  const bool is_two_shot = plan.algorithm == Algorithm::kTwoShot;
  if (!is_two_shot && !(narrow && plan.has_one_peer)) return nullptr;
  const std::size_t form = is_two_shot ? static_cast<std::size_t>(narrow) : 2;
  if (!op.has_fused_stages())
    return (op.has_residual() ? kNorms : kSums).at(static_cast<std::size_t>(op.dtype)).at(form);
  if (op.dtype != DType::kBFloat16 || op.experts.replace_input() ||
      (op.is_sandwich() && op.quantiser.applies()))
    return nullptr;
  return kFused.at(op.is_sandwich() ? 1 : 0).at(form);
}

bool load_in_place_kernels() {
  bool early = true;
  for (const auto& family : {kSums, kNorms, kFused}) {
    for (const auto& kernels : family) early &= load_kernels(kernels);
  }
  return early;
}

}  // namespace commd::gpu
