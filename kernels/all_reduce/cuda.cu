#include <cuda_runtime.h>

#include <array>

#include "kernels/all_reduce/cuda.h"
#include "kernels/all_reduce/kernel.cuh"

namespace commd::gpu {
namespace {

using Kernel = void (*)(AllReduceArgs);

enum Shape : std::uint8_t {
  kRaggedStream,
  kStream,
  kRaggedTile,
  kOnePacket,
  kTwoPackets,
  kShapeCount
};
using KernelsByShape = std::array<Kernel, kShapeCount>;

template <class Format, class Method, template <class> class Epilogue>
constexpr KernelsByShape kByShape = {
    all_reduce_streaming<Method, Share<Format, Ragged, 1, false>, Epilogue>,
    all_reduce_streaming<Method, Share<Format, Streamed, kStreamTilePackets, false>, Epilogue>,
    all_reduce_one_tile<Method, Share<Format, Ragged, 2, true>, Epilogue>,
    all_reduce_one_tile<Method, Share<Format, Aligned, 1, true>, Epilogue>,
    all_reduce_one_tile<Method, Share<Format, Aligned, most_tile_packets(Method::kAlgorithm), true>,
                        Epilogue>};

/// Indexed by 2 * has_norm + two_shot.
using KernelTable = std::array<KernelsByShape, 4>;

template <class Format>
constexpr KernelTable kTable = {
    kByShape<Format, OneShot, StoreSum>, kByShape<Format, TwoShot, StoreSum>,
    kByShape<Format, OneShot, ResidualRmsNorm>, kByShape<Format, TwoShot, ResidualRmsNorm>};

const KernelTable& kernels_for(DType dtype) {
  if (dtype == DType::kBFloat16) return kTable<BFloat16>;
  return dtype == DType::kFloat16 ? kTable<Float16> : kTable<Float32>;
}

/// Alignment may differ between ranks, so it picks the kernel but never changes the plan.
Shape shape_of(const AllReduceOp& op, const Plan& plan) {
  auto bits = static_cast<std::uintptr_t>(plan.row_elements * element_bytes(op.dtype));
  for (const std::byte* operand : std::initializer_list<const std::byte*>{
           op.input, op.residual, op.weight, op.output, op.residual_out}) {
    bits |= reinterpret_cast<std::uintptr_t>(operand);
  }
  const bool ragged = bits % kPacketBytes != 0;
  if (plan.only_tile_packets == 0) return ragged ? kRaggedStream : kStream;
  if (ragged) return kRaggedTile;
  return plan.only_tile_packets == 1 ? kOnePacket : kTwoPackets;
}

}  // namespace

bool load_all_reduce_kernels() {
  bool early = true;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const KernelsByShape& kernels : kernels_for(dtype)) early &= load_kernels(kernels);
  }
  return early;
}

void launch_all_reduce(const AllReduceOp& op, const Group& group, const GpuShare& share,
                       Stream stream, const Completion& completion) {
  const Plan plan = make_plan(op, group, share);
  const Release release = choose_release(op.programmatic_launch, share, completion);
  const AllReduceArgs args{
      {group,
       Signature::make(op.kind, op.dtype, plan.algorithm, op.tokens, op.hidden, grid_code(plan)),
       completion, new_badge(), op.tensor_bytes(), reach_bytes(plan), release},
      op,
      plan};

  const int variant = (op.has_norm() ? 2 : 0) + (plan.algorithm == Algorithm::kTwoShot ? 1 : 0);
  const Kernel kernel = kernels_for(op.dtype)[variant][shape_of(op, plan)];
  const dim3 grid(plan.block_rows, plan.parts);
  const dim3 block(plan.threads + plan.helper_threads, plan.teams);
  check_runtime(launch(kernel, grid, block, stream, op.programmatic_launch, args),
                "launch the all-reduce");
}

}  // namespace commd::gpu
