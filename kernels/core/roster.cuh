// How a GPU follows an elastic buffer's roster without reading the host's memory in each operation.
//
// A launch takes its members from the gate. Whoever finds a wait long, or is told by the process,
// copies the roster there. An operation in which two blocks or ranks differ on the members, or in
// which one drops out, is spoiled: its outputs are poisoned, but the buffer goes on.
#pragma once

#include "kernels/core/wait.cuh"

namespace commd::gpu {

/// Peers no longer wait for a rank that is out, and so may overwrite what it is still reading. They
/// therefore tell it first, and it looks at that word last.
__device__ __noinline__ inline void follow_roster(const Group& group) {
  const RankSet fresh = group.status->roster().outsiders() & first_ranks(group.world_size) &
                        ~static_cast<RankSet>(load_shared(group.gate->outsiders));
  if (fresh == 0) return;
  const RankSet told = fresh & load_shared(group.status->ranks[group.rank].mapped_ranks);
#pragma unroll 1
  for (int peer = 0; peer < group.world_size; ++peer) {
    if (includes(told, peer)) store_shared(group.slot(peer, 0).shut_out, 1U);
  }
  fence_system();
  fetch_or(group.gate->outsiders, fresh);
}

__device__ inline RankSet read_members(const Group& group) {
  const RankSet outsiders =
      group.elastic ? static_cast<RankSet>(load_shared(group.gate->outsiders)) : group.outsiders;
  return first_ranks(group.world_size) & ~outsiders;
}

__device__ __noinline__ inline void mark_spoiled(const Group& group, std::uint64_t operation) {
  if (group.elastic) follow_roster(group);
  store_shared(group.gate->spoiled, operation);
}

/// For a block that began `operation` with `members`.
__device__ __noinline__ inline bool is_spoiled(const Group& group, std::uint64_t operation,
                                               RankSet members) {
  if (read_members(group) != members) store_shared(group.gate->spoiled, operation);
  return load_shared(group.gate->spoiled) == operation;
}

}  // namespace commd::gpu
