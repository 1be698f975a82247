#pragma once

#include <array>
#include <memory>
#include <vector>

#include "client/memory/arena.h"
#include "client/memory/capacity.h"
#include "client/memory/live_graphs.h"
#include "client/process/fork_safety.h"
#include "kernels/moe/exchange.h"
#include "proto/ipc/layout.h"
#include "proto/ipc/relay.h"

namespace commd::client {

/// One rank's ranges of addresses for a buffer, which never move. A PendingRemap fills and empties
/// them.
struct RankMemory {
  /// Only reserves the addresses.
  RankMemory(Platform& platform, int device, int local_rank, const v1::Membership& membership);

  /// Takes the first descriptors of a Grant. After detach(), that may be another group's.
  void attach(const v1::Membership& membership, std::span<UniqueFd> fds);
  /// Lets go of all that is shared, and keeps the addresses. A graph that is replayed finds a
  /// failed gate of the process's own, and poisons its outputs. No kernel may be running.
  void detach() noexcept;
  /// Whether a graph has been replayed since then.
  [[nodiscard]] bool was_used_while_detached() const;

  [[nodiscard]] bool is_inline() const { return slots != nullptr; }
  [[nodiscard]] bool is_moe() const { return shape.moe; }
  [[nodiscard]] StatusPage& status() const { return page.host().status; }
  [[nodiscard]] RankStatus& own_status() const { return status().ranks[group.rank]; }
  [[nodiscard]] Mailbox& mailbox() const { return page.host().mailboxes[group.rank]; }
  [[nodiscard]] Group group_for(const Capacity& capacity) const;
  [[nodiscard]] PeerArenas arenas_for(const Capacity& capacity) const;
  /// How much there is of the memory that launches check at a guarded gate.
  [[nodiscard]] std::int64_t usable_bytes(const Capacity& capacity) const {
    return is_inline() ? capacity.slot_bytes : capacity.staging_bytes;
  }

  /// Tensors of a suspended buffer, or views of a rank that has left, may still be printed or
  /// inspected. That must not crash.
  void cover_arenas() noexcept;
  /// Tells the daemon what this rank would lose if memory went away.
  void publish_memory_in_use();
  void report(FaultKind kind) const { status().report(Reporter::client(group.rank), {kind}); }
  /// This rank's part of ExpertLoads, in words.
  [[nodiscard]] std::pair<int, int> own_loads(int experts) const;
  void clear_loads(int experts) const;
  /// For a call that has its own number of experts. The first such number is the one whose tokens
  /// are counted; true if this is it.
  bool counts_loads_of(int experts);
  /// The number of experts that ExpertLoads is laid out for.
  [[nodiscard]] int counted_experts() const;
  /// In the order of a Grant.
  [[nodiscard]] std::vector<int> fds_to_hand_back() const;

  Platform& platform;
  int device;
  const Shape shape;  ///< As it was at joining. Its kind and its options do not change.
  /// Over all nodes. Those of `group` are on this one.
  const int rank;
  const int world_size;
  const std::optional<relay::Topology> relay;  ///< If NCCL relays the buffer.
  PrivateFd page_fd;
  PrivateFd doorbell;
  PrivateFd control_fd;
  PageView page;
  PrivateFd presence;
  Mapping control;
  Mapping staging;
  std::shared_ptr<Arena> arena;
  std::unique_ptr<Mapping> slots;  ///< Only for inline launch.
  /// For inline launch, or if the spec shares them. Views of peers' weights keep them mapped.
  std::array<std::shared_ptr<Mapping>, kMaxRanks> peer_arenas;
  /// The chunks of staging and of the arena that the next daemon will need.
  std::array<std::vector<PrivateFd>, 2> chunk_fds;
  /// How far views of peers' arenas have reached.
  std::atomic<std::int64_t> viewed_bytes = 0;
  LiveGraphs live_graphs;
  Group group;  ///< Without a slot size, which depends on the call.
  GpuShare share;
  /// Whether operations wait with a stream memory operation, which has no deadline of its own.
  bool waits_on_stream;
  std::atomic<int> num_experts = 0;

 private:
  bool has_own_gate_ = false;
  std::mutex in_use_mutex_;
};

/// Frees the memory. If a graph is still alive, the gate and the page stay mapped, so that a replay
/// finds the failed gate and poisons its outputs. A later release() frees those.
void release(std::shared_ptr<RankMemory> memory);

}  // namespace commd::client
