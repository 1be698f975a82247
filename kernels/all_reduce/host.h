#pragma once

#include "kernels/all_reduce/op.h"
#include "kernels/core/group.h"

namespace commd::host {

/// How much of a slot any call touches. Every slot has this much.
inline constexpr std::int64_t kExtentBytes = kMiB;

/// Runs a validated `op` on the calling thread. On failure, poisons the outputs and returns false.
/// Workers and the daemon both run it this way.
bool run_all_reduce(const AllReduceOp& op, const Group& group);

void poison_outputs(const AllReduceOp& op);

}  // namespace commd::host
