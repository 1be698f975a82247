#include <array>

#include "kernels/all_reduce/exchange.cuh"
#include "kernels/all_reduce/kernel_table.cuh"

namespace commd::gpu {
namespace {

/// Indexed by DType.
using Kernels = std::array<Kernel, 3>;

constexpr Kernels kGathers{exchange_rows<Gather<BFloat16>>, exchange_rows<Gather<BFloat16>>,
                           exchange_rows<Gather<Float32>>};
constexpr Kernels kScatters{exchange_rows<Scatter<BFloat16>>, exchange_rows<Scatter<Float16>>,
                            exchange_rows<Scatter<Float32>>};
constexpr Kernels kGeneralNorms{exchange_rows<GatherAndNorm<RaggedStream<BFloat16>, AnyNorm>>,
                                exchange_rows<GatherAndNorm<RaggedStream<Float16>, AnyNorm>>,
                                exchange_rows<GatherAndNorm<RaggedStream<Float32>, AnyNorm>>};
constexpr Kernels kUsualNorms{exchange_rows<GatherAndNorm<AlignedStream<BFloat16>, SandwichNorm>>,
                              kGeneralNorms[1], kGeneralNorms[2]};

}  // namespace

Kernel exchange_kernel(const AllReduceOp& op, bool usual) {
  const auto dtype = static_cast<std::size_t>(op.dtype);
  if (!op.has_residual()) return (op.gathers() ? kGathers : kScatters).at(dtype);
  return (usual && !op.quantiser.applies() ? kUsualNorms : kGeneralNorms).at(dtype);
}

bool load_exchange_kernels() {
  bool early = true;
  for (const Kernels& kernels : {kGathers, kScatters, kGeneralNorms, kUsualNorms})
    early &= load_kernels(kernels);
  return early;
}

}  // namespace commd::gpu
