#pragma once

#include <memory>

#include "client/rank_memory.h"
#include "kernels/all_reduce/op.h"

namespace commd::client {

/// Runs one rank's operations on one backend, itself or through the daemon. Its caller makes one
/// call at a time.
class Launcher {
 public:
  virtual ~Launcher() = default;

  /// `op` is valid. If the operation fails, that shows on the status page.
  virtual void run(const AllReduceOp& op, void* stream) = 0;
  virtual void reject(void* stream) = 0;
  /// True if nothing will touch the slots from now on, a replayed graph included.
  virtual bool close_gate() = 0;
  /// Waits for every operation that this process has started. False if it cannot, because a
  /// graph is being captured. If it throws, the GPU has stopped running them.
  virtual bool drain() = 0;
};

std::unique_ptr<Launcher> make_host_launcher(const RankMemory& memory);
std::unique_ptr<Launcher> make_cuda_launcher(const RankMemory& memory, DType dtype);

}  // namespace commd::client
