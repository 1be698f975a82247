// How a call that MoeOp::shrinks gives the remaining ranks' results when a mask has spoiled it.
//
// A rank can drop out after it has served some peers and not others, so ranks differ on whether the
// call was spoiled. Each that was tells the rest. A barrier follows every such call, after which
// all know. The call is then launched again, and ends before it enters the gate unless it is
// wanted.
#pragma once

#include "kernels/moe/exchange.h"
#include "kernels/moe/op.h"

namespace commd {

inline MoeOp barrier_after(const MoeOp& op) {
  return {.kind = OpKind::kMoeBarrier,
          .programmatic_launch = op.programmatic_launch,
          .sm_budget = 1,
          .rank = op.rank,
          .world_size = op.world_size,
          .experts = op.experts,
          .top_k = 1,
          .max_tokens = 1};
}

inline MoeOp retry_of(MoeOp op) {
  op.is_retry = true;
  op.counts_loads = false;
  return op;
}

/// In `owner`'s slot: the last operation of that parity which was spoiled on `rank`.
COMMD_HOST_DEVICE inline std::uint64_t& spoiled_on(const Group& group, int owner,
                                                   std::uint64_t operation, int rank) {
  return reinterpret_cast<MoeSlot&>(group.slot(owner, operation)).spoiled[rank];
}

/// For the end of a spoiled operation. The peer has begun it, so it has read the last such word.
COMMD_HOST_DEVICE inline void ask_for_retry(const Group& group, std::uint64_t operation, int peer) {
  store_sys(spoiled_on(group, peer, operation, group.rank), operation);
  fence_system();
}

/// For a barrier that has heard from every rank that is left.
COMMD_HOST_DEVICE inline bool has_asked_for_retry(const Group& group, std::uint64_t barrier,
                                                  int peer) {
  return load_sys(spoiled_on(group, group.rank, barrier - 1, peer)) == barrier - 1;
}

}  // namespace commd
