#include "client/memory/rank_memory.h"

#include "client/process/log.h"
#include "kernels/base/fail.h"
#include "proto/ipc/presence.h"

namespace commd::client {
namespace {

/// Addresses cost nothing until memory is behind them, and they bound how far a region can grow.
std::int64_t room_to_grow(const v1::Layout::Region& region) {
  constexpr std::int64_t kAmpleBytes = 16 * kKiB * kMiB;
  return std::max(kAmpleBytes, 4 * size_bytes(region));
}

UniqueFd take(std::span<UniqueFd> fds, GrantedFd which) {
  if (fds.size() <= which) fail(ErrorCode::kInternal, "the daemon sent too few descriptors");
  return std::move(fds[which]);
}

}  // namespace

RankMemory::RankMemory(Platform& platform, int device, int local_rank,
                       const v1::Membership& membership)
    : platform(platform),
      device(device),
      shape(shape_of(membership.spec())),
      rank(first_rank_of(membership) + local_rank),
      world_size(count_ranks(membership.spec())),
      relay(is_relayed(membership.spec()) ? std::optional(topology_of(membership.spec()))
                                          : std::nullopt),
      page(platform, device),
      control(platform, {device}, membership.layout().control_bytes()),
      staging(platform, {device}, room_to_grow(membership.layout().staging())),
      arena(std::make_shared<Arena>(platform, device, room_to_grow(membership.layout().arena()))),
      group{nullptr,    reinterpret_cast<Gate*>(control.base()), nullptr, 0,
            local_rank, membership.spec().world_size()},
      share{membership.sm_count(), membership.ranks_per_gpu()},
      waits_on_stream(platform.backend() == v1::BACKEND_CUDA &&
                      membership.launch() == v1::LAUNCH_DAEMON &&
                      !membership.concurrent_with_daemon()) {
  if (membership.launch() == v1::LAUNCH_INLINE) {
    slots = std::make_unique<Mapping>(platform, std::vector{device},
                                      Group::slot_offset(group.world_size, 0));
    group.slots = slots->base();
    group.elastic = shape.elastic;
    share.waits_for_late_ranks = true;
  }
  const RankSet peers =
      ChunkOwners::mapped_by(local_rank, membership).of_arenas & ~only(local_rank);
  for (int peer = 0; peer < group.world_size; ++peer) {
    if (includes(peers, peer))
      peer_arenas.at(peer) =
          std::make_shared<Mapping>(platform, std::vector{device}, arena->mapping().bytes());
  }
}

void RankMemory::attach(const v1::Membership& membership, std::span<UniqueFd> fds) {
  page_fd = PrivateFd(take(fds, kPageFd));
  doorbell = PrivateFd(take(fds, kDoorbellFd));
  control_fd = PrivateFd(take(fds, kControlFd));
  page.map(&page_fd.fd());
  // CUDA promises the same address only where a GPU can use the host's own, as is usual.
  if (group.status != &page.device()->status && !live_graphs.is_empty())
    fail(ErrorCode::kConflict, "the GPU has its status page at a new address; destroy its graphs");
  group.status = &page.device()->status;
  presence = PrivateFd(announce_presence(page_fd.fd(), page.host(), group.rank));
  has_own_gate_ = false;
  control.clear();
  control.map(0, control_fd.fd(), control.bytes());
  wipe_chunk(platform, device, control.base(), control.bytes());
  // The page may hold the gate of a worker that this one replaces.
  Gate& shown = page.host().gates[group.rank];
  for (std::uint64_t* word : {&shown.state, &shown.exits, &shown.occupants})
    store_sys(*word, std::uint64_t{0});
  shown.history.clear();
  if (platform.backend() == v1::BACKEND_HOST) group.gate = &shown;
  const std::uint64_t masked_ranks = membership.layout().absent_ranks();
  if (group.elastic)
    platform.copy(device, &group.gate->masked_ranks, &masked_ranks, sizeof masked_ranks);
  group.spoiled = &group.status->ranks[group.rank].spoiled;
  store_sys(own_status().spoiled, std::uint64_t{0});
  store_sys(own_status().may_be_behind, 0U);
  MemoryInUse& memory_in_use = page.host().memory_in_use[group.rank];
  store_sys(memory_in_use.staging_room_bytes, staging.bytes());
  store_sys(memory_in_use.arena_room_bytes, arena->mapping().bytes());
  group.loads = find_loads(platform, control.base(), page.host());
  num_experts = membership.spec().moe().num_experts();
  if (is_moe()) clear_loads(num_experts);
  publish_memory_in_use();
}

void RankMemory::detach() noexcept {
  for (Mapping* mapping : {slots.get(), &staging, &arena->mapping(), &control}) {
    if (mapping != nullptr) mapping->clear();
  }
  for (const auto& peer_arena : peer_arenas) {
    if (peer_arena) peer_arena->clear();
  }
  chunk_fds = {};
  for (PrivateFd* fd : {&page_fd, &doorbell, &control_fd, &presence}) *fd = {};
  cover_arenas();
  has_own_gate_ = false;
  try {
    page.map(nullptr);
    report(FaultKind::kSuspended);
    if (platform.backend() == v1::BACKEND_HOST) return;
    control.map_private();
    wipe_chunk(platform, device, control.base(), control.bytes());
    const std::uint64_t failed = GateState::kGuarded | GateState::kFailed;
    platform.copy(device, &group.gate->state, &failed, sizeof failed);
    has_own_gate_ = true;
  } catch (const std::exception& error) {
    log(fmt::format("replay no graph of a buffer until it is restored: {}", error.what()));
  }
}

bool RankMemory::was_used_while_detached() const {
  GateState gate_state{};
  if (has_own_gate_) platform.copy(device, &gate_state, &group.gate->state, sizeof gate_state);
  return gate_state.begun() > 0;
}

std::pair<int, int> RankMemory::own_loads(int experts) const {
  const ExpertRanges ranges(experts, world_size);
  return {ExpertLoads::start(group.rank, ranges.first(rank)), 1 + ranges.count(rank)};
}

void RankMemory::clear_loads(int experts) const {
  const auto [first, count] = own_loads(experts);
  if (platform.backend() != v1::BACKEND_HOST)
    platform.fill(device, reinterpret_cast<std::byte*>(group.loads + first), 0,
                  count * std::int64_t{sizeof *group.loads});
  for (int word = first; word < first + count; ++word)
    store_sys(page.host().loads.words[word], std::uint64_t{0});
}

bool RankMemory::counts_loads_of(int experts) {
  std::int32_t& called = page.host().called_experts;
  if (load_sys(called) == 0) store_sys(called, experts);
  return load_sys(called) == experts;
}

int RankMemory::counted_experts() const {
  const int called = std::min(load_sys(page.host().called_experts), kMaxExperts);
  return called > 0 ? called : num_experts.load();
}

Group RankMemory::group_for(const Capacity& capacity) const {
  Group sized = group;
  sized.slot_bytes = capacity.slot_bytes;
  return sized;
}

PeerArenas RankMemory::arenas_for(const Capacity& capacity) const {
  PeerArenas arenas{.bytes = capacity.arena_bytes};
  for (int peer = 0; peer < group.world_size; ++peer)
    arenas.bases[peer] = (peer_arenas.at(peer) ? *peer_arenas.at(peer) : arena->mapping()).base();
  return arenas;
}

void RankMemory::cover_arenas() noexcept {
  arena->mapping().cover(arena->pinned_bytes());
  for (const auto& peer_arena : peer_arenas) {
    if (peer_arena.use_count() > 1) peer_arena->cover(viewed_bytes);
  }
}

void RankMemory::publish_memory_in_use() {
  const std::lock_guard lock(in_use_mutex_);
  MemoryInUse& memory_in_use = page.host().memory_in_use[group.rank];
  const LiveGraphs::Extent extent = live_graphs.furthest();
  store_sys(memory_in_use.captured_call.shape, extent.call.shape);
  store_sys(memory_in_use.captured_call.call, extent.call.call);
  store_sys(memory_in_use.captured_bytes, extent.bytes);
  store_sys(memory_in_use.served_slot_bytes, extent.served_slot_bytes);
  store_sys(memory_in_use.pinned_bytes, arena->pinned_bytes());
}

std::vector<int> RankMemory::fds_to_hand_back() const {
  std::vector fds{page_fd.fd().get(), doorbell.fd().get(), control_fd.fd().get()};
  for (const std::vector<PrivateFd>& region : chunk_fds) {
    for (const PrivateFd& chunk : region) fds.push_back(chunk.fd().get());
  }
  return fds;
}

void release(std::shared_ptr<RankMemory> memory) {
  memory->slots.reset();
  memory->staging.clear();
  memory->arena.reset();
  memory->peer_arenas = {};
  memory->chunk_fds = {};
  memory->presence = {};

  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<RankMemory>>;
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(memory));
  std::erase_if(*kept, [](const auto& closed) { return closed->live_graphs.is_empty(); });
}

}  // namespace commd::client
