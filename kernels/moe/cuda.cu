#include <cuda_runtime.h>

#include <array>

#include "kernels/moe/balance.cuh"
#include "kernels/moe/combine.cuh"
#include "kernels/moe/cuda.h"
#include "kernels/moe/dispatch.cuh"
#include "kernels/moe/prefetch.cuh"

namespace commd::gpu {
namespace {

/// Any block may have written anywhere, so each one that fails poisons everything.
__device__ void poison_outputs(const MoeArgs& args) {
#pragma unroll 1
  for (int operand = MoeOp::kOutput; operand < MoeOp::kOperands; ++operand) {
    fill_bytes(args.op.at[operand], args.plan.poisoned_bytes[operand - MoeOp::kOutput],
               args.op.poison(operand), threadIdx.x, kMoeThreads);
  }
}

template <class Operation>
__global__ void __launch_bounds__(kMoeThreads, 1) exchange(const __grid_constant__ MoeArgs args) {
  fetch_parameters(args);
  take_turn(args.collective);
  Link::prepare(args);
  Operation::prepare(args);
  MoeCollective collective(args.collective, args.half);
  if (collective.ok()) {
    Link link(args, collective);
    Operation operation(args, link);
    if (link.begin() && (args.half == Half::kReceive || operation.send()) &&
        args.half != Half::kSend)
      operation.receive();
    if (collective.sync() && threadIdx.x == 0) collective.observe_failure();
    if (!collective.sync() && args.plan.is_in_place()) link.withdraw();
  }
  if (!collective.ok()) {
    const bool spoiled = collective.publish_failure();
    poison_outputs(args);
    if (spoiled) {
      collective.sync();
      if (threadIdx.x == 0) mark_handle_spoiled(args.op);
      collective.pass_over(args.half);
    }
  }
  collective.leave(args.half);
}

__global__ void __launch_bounds__(kMoeThreads)
    count_tokens(const TokenCountsOp op, const Group group, const Signature signature) {
  __shared__ int counts[kMaxExperts + kMaxWorld];
  const int thread = static_cast<int>(threadIdx.x);
  for (int counter = thread; counter < op.counters(); counter += kMoeThreads) counts[counter] = 0;
  __syncthreads();
  bool failed = false;
  for (int token = thread; !failed && token < op.tokens; token += kMoeThreads) {
    std::int64_t seen = 0;
    failed = !op.count(token, seen, [&](int counter) { atomicAdd(&counts[counter], 1); });
    const Waiter self{group.rank, group.world_size, 0, signature};
    if (failed)
      raise_fault(*group.gate, *group.status, group.rank,
                  self.fault(FaultKind::kBadExpert, only(group.rank), token, seen));
  }
  failed = __syncthreads_or(static_cast<int>(failed)) != 0;
  for (int counter = thread; counter < op.counters(); counter += kMoeThreads)
    op.output(counter) = failed ? 0 : counts[counter];
  if (failed && op.in_rank != nullptr)
    fill_bytes(reinterpret_cast<std::byte*>(op.in_rank), op.tokens * op.world_size, 0, thread,
               kMoeThreads);
}

/// In the order of DType.
template <class Rows>
constexpr std::array kCombines{exchange<Combine<BFloat16, Rows>>, exchange<Combine<Float16, Rows>>,
                               exchange<Combine<Float32, Rows>>};

/// Indexed by whether the call is long.
template <Quantisation kFormat>
constexpr std::array kDispatches{exchange<Dispatch<WholePackets, FixedWire<kFormat>, false>>,
                                 exchange<Dispatch<WholePackets, FixedWire<kFormat>, true>>};
constexpr std::array kAnyDispatch{exchange<Dispatch<AnyBytes, AnyWire>>};

constexpr std::array kLending{exchange<Balance>, exchange<Prefetch>};

/// This may differ between ranks, so it picks the kernel but never changes the plan.
bool has_whole_packets(const MoeOp& op) {
  auto bits = static_cast<std::uintptr_t>(op.input_bytes(0) | op.output_bytes(0));
  const auto add = [&](int operand) { bits |= reinterpret_cast<std::uintptr_t>(op.at[operand]); };
  for (const int operand : {MoeOp::kInput, MoeOp::kOutput}) add(operand);
  for (int bias = 1; op.kind == OpKind::kCombine && bias <= 2; ++bias) add(MoeOp::kInput + bias);
  return bits % kPacketBytes == 0;
}

auto kernel_for(const MoeOp& op, const MoePlan& plan) {
  if (lends_experts(op.kind)) return kLending[op.kind == OpKind::kBalance ? 0 : 1];
  const bool whole = has_whole_packets(op);
  if (op.kind == OpKind::kCombine)
    return (whole ? kCombines<WholePackets> : kCombines<AnyBytes>).at(static_cast<int>(op.dtype));
  const int length = plan.is_short(op.tokens) ? 0 : 1;
  if (whole && op.quantisation == Quantisation::kNone)
    return kDispatches<Quantisation::kNone>.at(length);
  const bool common =
      whole && op.quantisation == Quantisation::kFp8Block && op.dtype == DType::kBFloat16;
  return common ? kDispatches<Quantisation::kFp8Block>.at(length) : kAnyDispatch[0];
}

}  // namespace

bool load_moe_kernels() {
  load_kernel(reinterpret_cast<const void*>(count_tokens));
  load_kernels(kLending);
  load_kernels(kCombines<AnyBytes>);
  load_kernels(kCombines<WholePackets>);
  load_kernels(kDispatches<Quantisation::kNone>);
  load_kernels(kDispatches<Quantisation::kFp8Block>);
  return load_kernels(kAnyDispatch);
}

void launch_moe(const MoeOp& op, const MoePlan& plan, Half half, const Group& group,
                const GpuShare& share, const PeerArenas& arenas, Stream stream,
                const Completion& completion) {
  // That the peers have sent does not show that their receives have SMs.
  const bool may_release = op.programmatic_launch && !op.holds_next_kernel &&
                           (half != Half::kReceive || share.ranks_per_gpu == 1);
  const MoeArgs args{
      {group, op.signature(plan.blocks.value), completion, new_launch_id(), op.bytes(MoeOp::kInput),
       plan.extent_bytes, choose_release(may_release, share, completion)},
      op,
      plan,
      arenas,
      half};
  check_runtime(launch(kernel_for(op, plan), plan.blocks.value, kMoeThreads, stream,
                       op.programmatic_launch, args),
                "launch the dispatch or combine");
}

void launch_token_counts(const TokenCountsOp& op, const Group& group, Stream stream) {
  count_tokens<<<1, kMoeThreads, 0, stream>>>(op, group, op.signature());
  check_runtime(cudaGetLastError(), "count tokens");
}

}  // namespace commd::gpu
