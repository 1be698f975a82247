// What an all-reduce kernel is given, and how its plan becomes a launch.
#pragma once

#include "kernels/all_reduce/op.h"
#include "kernels/all_reduce/plan.h"
#include "kernels/core/arenas.h"
#include "kernels/core/collective.cuh"
#include "kernels/core/cuda_launch.h"

namespace commd::gpu {

/// Where in its arena peers may read a rank's input. The default offers nothing.
struct InputOffer {
  /// Nothing, if the offset is negative or too large to say.
  static InputOffer at(std::int64_t offset_bytes) {
    const std::int64_t bits = offset_bytes / kPacketBytes + 1;
    return {offset_bytes >= 0 && bits < UINT32_MAX ? static_cast<std::uint32_t>(bits) : 0};
  }
  [[nodiscard]] COMMD_HOST_DEVICE bool is_made() const { return bits != 0; }
  [[nodiscard]] COMMD_HOST_DEVICE std::int64_t offset_bytes() const {
    return std::int64_t{bits - 1} * kPacketBytes;
  }

  std::uint32_t bits;
};

struct AllReduceArgs {
  CollectiveArgs collective;
  Plan plan;
  AllReduceOp op;
  quant::ScaleGrid scale_grid;
  InputOffer input_offer;
};

struct InPlaceArgs {
  AllReduceArgs call;
  InPlacePlan plan;
  PeerArenas arenas;
};

AllReduceArgs make_args(const AllReduceOp& op, const Group& group, const GpuShare& share,
                        const Completion& completion);

template <class Args>
void launch_as_planned(void (*kernel)(Args), const Args& args, const Plan& plan,
                       const AllReduceOp& op, Stream stream) {
  const dim3 grid(plan.block_rows, plan.parts);
  const dim3 block(plan.threads + plan.helper_threads, plan.teams);
  const int cluster_height = op.may_cluster && plan.fits_clusters ? plan.parts : 1;
  check_runtime(launch(kernel, grid, block, stream, op.programmatic_launch, args, cluster_height),
                "launch the all-reduce");
}

}  // namespace commd::gpu
