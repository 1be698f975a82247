// The CUDA side of kernels/core, for callers that are not compiled by nvcc.
#pragma once

#include <cstdint>

#include "kernels/core/group.h"

struct CUstream_st;

namespace commd::gpu {

using Stream = CUstream_st*;

/// Throws if `result`, a cudaError_t, is a failure.
void check_runtime(int result, const char* action);

/// Tells one launch from any other that could run beside it.
std::uint64_t new_launch_id();

/// Makes the current context load `kernel` now: a lazy load can wait on a kernel that is spinning.
/// True if it can be launched early, which needs it to be compiled for sm_90.
bool load_kernel(const void* kernel);

template <class Kernels>
bool load_kernels(const Kernels& kernels) {
  bool early = true;
  for (const auto kernel : kernels) early &= load_kernel(reinterpret_cast<const void*>(kernel));
  return early;
}

void load_gate_kernels();
void load_probe_kernels();

/// Counts a call that this rank refused, at its place in `stream`, so that no peer waits for it.
void launch_rejection(const Group& group, Stream stream);

/// Runs Gate::obey(), whose answer goes to RankStatus::gate_answer. `to_clear`, if there is one, is
/// zeroed first.
void launch_gate_order(const Group& group, GateOrder order, Stream stream,
                       std::uint32_t* to_clear = nullptr);

/// How much of a slot's payload launch_multicast_probe() writes, twice, for each rank.
inline constexpr std::int64_t kProbeBytes = 64 * kKiB;

/// Sends every kind of bit pattern to all ranks' slots of one parity: first through
/// Group::multicast, and in the bytes after those to each rank in turn.
void launch_multicast_probe(const Group& group, int parity, Stream stream);

/// Copies kProbeBytes with the loads and stores that operations use on a peer's memory.
void launch_peer_probe(std::byte* to, const std::byte* from, Stream stream);

/// Writes 1 for each rank that is no member when `stream` comes to it, and 0 for the others.
void launch_mask_query(const Group& group, std::int32_t* masked, Stream stream);

}  // namespace commd::gpu
