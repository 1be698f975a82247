#pragma once

#include <memory>
#include <span>

#include "client/launch/moe_call.h"
#include "client/memory/rank_memory.h"
#include "kernels/all_reduce/op.h"
#include "kernels/moe/token_counts.h"

namespace commd::client {

/// Runs one rank's operations on one backend, itself or through the daemon.
class Launcher {
 public:
  virtual ~Launcher() = default;

  // One call at a time.

  /// `op` is valid. If the operation fails, that shows on the status page. Each run() returns false
  /// if that has happened already, as only the host can tell.
  virtual bool run(const AllReduceOp& op, const Capacity& capacity, void* stream) = 0;
  /// On the host, the receive does all of a call that is split.
  virtual bool run(const MoeCall& call, Half half, void* stream) = 0;
  virtual void poison_outputs(const MoeOp& op, void* stream) = 0;
  /// Makes `stream` wait for the last call.
  virtual void follow(void* stream) = 0;
  virtual void reject(void* stream) = 0;

  // From any thread, at any time.

  virtual bool run(const TokenCountsOp& op, void* stream) = 0;
  /// These two take `stream`'s turn, but are no calls. `from` is on the host, and is read at once.
  virtual void write(void* to, std::span<const std::int32_t> from, void* stream) = 0;
  virtual void read_mask(std::int32_t* masked, void* stream) = 0;
  [[nodiscard]] virtual bool is_capturing(void* stream) const = 0;
  /// Whether any larger capacity would run `op` in the same way.
  [[nodiscard]] virtual bool fits(const AllReduceOp& op, const Capacity& capacity) const = 0;
  /// Whether a call that has returned has yet to finish. Graph replays do not count.
  [[nodiscard]] virtual bool has_queued_calls() const = 0;
  /// Returns the gate's answer, which for kUnguard and kFollowMask means nothing.
  virtual std::uint64_t order_gate(GateOrder order) = 0;
  /// This and drain() end at an Interruption.
  virtual void synchronize(void* stream) = 0;
  /// Waits for every operation that this process has started. False if it cannot, because a
  /// graph is being captured. If it throws, the GPU has stopped running them.
  virtual bool drain() = 0;
};

std::unique_ptr<Launcher> make_host_launcher(RankMemory& memory);
std::unique_ptr<Launcher> make_cuda_launcher(RankMemory& memory);

}  // namespace commd::client
