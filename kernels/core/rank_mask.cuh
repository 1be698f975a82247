// How a GPU follows an elastic buffer's rank mask without reading the host's memory in each
// operation.
//
// A launch takes its members from the gate. Whoever finds a wait long, or is told by the process,
// copies the rank mask there. An operation in which two ranks differ on the members, or
// in which one drops out, is spoiled: its outputs are poisoned, but the buffer goes on.
#pragma once

#include "kernels/core/wait.cuh"

namespace commd::gpu {

/// Peers no longer wait for a rank that is out, and so may overwrite what it is still reading. They
/// therefore tell it first, and it looks at that word last.
__device__ __noinline__ inline void follow_mask(const Group& group) {
  const RankSet fresh = group.status->rank_mask().masked_ranks() & first_ranks(group.world_size) &
                        ~static_cast<RankSet>(load_sys(group.gate->masked_ranks));
  if (fresh == 0) return;
  const RankSet told = fresh & load_sys(group.status->ranks[group.rank].mapped_ranks);
#pragma unroll 1
  for (int peer = 0; peer < group.world_size; ++peer) {
    if (includes(told, peer)) store_sys(group.slot(peer, 0).shut_out, 1U);
  }
  fence_system();
  fetch_or(group.gate->masked_ranks, fresh);
}

__device__ inline RankSet read_members(const Group& group) {
  const RankSet masked_ranks =
      group.elastic ? static_cast<RankSet>(load_sys(group.gate->masked_ranks)) : group.masked_ranks;
  return first_ranks(group.world_size) & ~masked_ranks;
}

/// The members that the first block to ask has read. One block speaks for all to the peers, who
/// would wait in vain for another that was spoiled by an older view.
__device__ inline RankSet agree_on_members(Gate& gate, std::uint64_t operation, RankSet members) {
  const std::uint64_t seen = load_sys(gate.agreed);
  if (seen >> kMaxRanks != operation)
    compare_and_swap(gate.agreed, seen, operation << kMaxRanks | members);
  return static_cast<RankSet>(load_sys(gate.agreed)) & first_ranks(kMaxRanks);
}

__device__ __noinline__ inline void mark_spoiled(const Group& group, std::uint64_t operation) {
  if (group.elastic) follow_mask(group);
  store_sys(group.gate->spoiled, operation);
}

/// For a block that began `operation` with `members`.
__device__ __noinline__ inline bool is_spoiled(const Group& group, std::uint64_t operation,
                                               RankSet members) {
  if (read_members(group) != members) store_sys(group.gate->spoiled, operation);
  return load_sys(group.gate->spoiled) == operation;
}

}  // namespace commd::gpu
