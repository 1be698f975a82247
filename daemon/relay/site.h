#pragma once

#include <chrono>
#include <thread>
#include <vector>

#include "daemon/executor/executor.h"
#include "daemon/relay/join_token.h"
#include "daemon/relay/queue_budget.h"
#include "kernels/relay/moe_room.h"
#include "proto/platform/nccl.h"
#include "proto/platform/platform.h"

namespace commd::daemon {

/// One node's place in a relayed buffer.
struct Site {
  Platform& platform;
  Executor& executor;
  QueueBudget& budget;
  const nccl::Library& nccl;
  v1::JoinToken token;
  int node;
  int nodes;
  relay::Topology topology;
  std::vector<int> devices;  ///< Of the node's ranks.
  /// For a step that every node is known to be taking.
  std::chrono::milliseconds patience;

  [[nodiscard]] int ranks() const { return static_cast<int>(devices.size()); }
  [[nodiscard]] int first_rank() const { return node * ranks(); }
  /// What a node may add to a round. It reaches only the first rank's island.
  [[nodiscard]] std::int64_t most_cargo_bytes() const {
    const bool can_carry = nodes > 1 && nodes <= kMaxRanks && topology.islands == nodes;
    return can_carry ? 512 * kKiB / nodes / kPacketBytes * kPacketBytes : 0;
  }
};

/// Between two looks at something that was begun `since`.
inline void relax(const Platform& platform, Clock::time_point since) {
  using namespace std::chrono_literals;
  // On the host, the workers need the cores.
  const auto eager = platform.backend() == v1::BACKEND_CUDA ? 200ms : 0ms;
  const auto waited = Clock::now() - since;
  if (waited < eager) return std::this_thread::yield();
  std::this_thread::sleep_for(waited < 20ms ? 50us : 1ms);
}

}  // namespace commd::daemon
