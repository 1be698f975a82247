#pragma once

#include "kernels/moe/link.cuh"

namespace commd::gpu {

/// A block's part of a prefetch. That an expert's owner has begun the operation shows that it has
/// written the weights.
class Prefetch {
 public:
  static __device__ void prepare(const MoeArgs& /*args*/) {}

  __device__ Prefetch(const MoeArgs& args, Link& link) : args_(args), op_(args.op), link_(link) {}

  __device__ bool send() const {
    if (Link::is_envoy()) link_.announce(0);
    return true;
  }

  __device__ void receive() const {
    if (!link_.hear_offers([] {})) return;
    const std::int64_t thread = block() * kMoeThreads + threadIdx.x;
    const std::int64_t threads = std::int64_t{args_.plan.blocks.value} * kMoeThreads;
#pragma unroll 1
    for (int slot = 0; slot < op_.slots; ++slot) {
      std::int64_t seen = 0;
      const int expert = args_.plan.ids.read(slot, seen);
      if (expert == ExpertIds::kBad && threadIdx.x == 0)
        link_.collective().refuse(FaultKind::kBadExpert, only(op_.rank), slot, seen);
      if (expert < 0) continue;
      std::byte* to = op_.at[MoeOp::kOutput] + slot * op_.expert_bytes();
      const std::byte* from =
          find_expert(op_, args_.plan, args_.arenas, MoeCollective::members(), expert);
      if (from == nullptr) {
        fill_bytes(to, op_.expert_bytes(), op_.poison(MoeOp::kOutput), thread, threads);
      } else {
        copy(from, to, thread * kPacketBytes, threads * kPacketBytes);
      }
    }
  }

 private:
  __device__ void copy(const std::byte* from, std::byte* to, std::int64_t first,
                       std::int64_t step) const {
    constexpr int kBatch = 8;
    const std::int64_t bytes = op_.expert_bytes();
#pragma unroll 1
    for (std::int64_t at = first; at < bytes; at += kBatch * step) {
      Packet packets[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (at + i * step < bytes) packets[i] = load_staged(from + at + i * step);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (at + i * step < bytes)
          WholePackets::store(to + at + i * step, kPacketBytes, packets[i]);
      }
    }
  }

  const MoeArgs& args_;
  const MoeOp& op_;
  Link& link_;
};

}  // namespace commd::gpu
