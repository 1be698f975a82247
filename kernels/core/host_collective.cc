#include "kernels/core/host_collective.h"

#include <bit>
#include <chrono>
#include <thread>

#include "kernels/core/host_wait.h"

namespace commd::host {

std::uint64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

namespace {

/// For waits on the status page: sleeps briefly, and returns the time waited so far.
struct Pause {
  std::uint64_t start_ns = now_ns();

  std::uint64_t operator()() const {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    return now_ns() - start_ns;
  }
};

bool may_pass_guard(StatusPage& status, const Waiter& waiter, std::int64_t extent_bytes) {
  Fault fault;
  const bool passed = pass_guard(status, waiter, extent_bytes, fault, Pause());
  if (fault.kind != FaultKind::kNone) status.report(Reporter::kernel(waiter.rank), fault);
  return passed;
}

}  // namespace

Visit::Visit(const Group& group, Signature signature, std::int64_t input_bytes,
             std::int64_t extent_bytes)
    : gate_(*group.gate) {
  const GateState gate_state{fetch_add(gate_.state, GateState::kOperation)};
  waiter_ = {group.rank, group.world_size, gate_state.operation(),
             signature.after_rejections(gate_state.rejections())};
  admitted_ = !gate_state.failed() && !group.status->stops(group.rank) &&
              (!gate_state.guarded() || may_pass_guard(*group.status, waiter_, extent_bytes));
  if (admitted_) gate_.history.begin(waiter_.operation, waiter_.signature, input_bytes, now_ns());
}

Visit::~Visit() { fetch_add(gate_.exits, GateState::kOperation); }

void Visit::note_success() const { gate_.history.end(waiter_.operation, now_ns()); }

void count_rejection(const Group& group) {
  const Fault fault =
      count_refusal(*group.gate, *group.status, group.rank, group.world_size, Pause());
  if (fault.kind != FaultKind::kNone) group.status->report(Reporter::kernel(group.rank), fault);
}

Collective::Collective(const Group& group, Signature signature, std::int64_t input_bytes,
                       std::int64_t extent_bytes)
    : group_(group), visit_(group, signature, input_bytes, extent_bytes) {
  ok_ = ok_ && has(group.rank);
  for (int peer = 0; ok_ && peer < group.world_size; ++peer) {
    if (!has(peer)) continue;
    store_sys(slot(peer).barrier.views[group.rank], members_);
    slot(peer).headers[group.rank].write(waiter_.operation, waiter_.signature);
  }
}

Collective::~Collective() {
  if (ok_) visit_.note_success();
}

bool Collective::refuse(FaultKind kind, RankSet culprits, std::int64_t first, std::int64_t second) {
  group_.status->report(Reporter::kernel(group_.rank),
                        waiter_.fault(kind, culprits, first, second));
  return ok_ = false;
}

bool Collective::spoil() {
  // Peers with the same members would wait at the first barrier in vain.
  for (int peer = 0; barriers_ == 0 && peer < group_.world_size; ++peer) {
    if (has(peer)) store_sys(slot(peer).barrier.views[group_.rank], RankSet{0});
  }
  spoiled_ = true;
  return ok_ = false;
}

bool Collective::pass_over() {
  // Peers that gave up on the operation, or on this rank, may have overwritten what it has read.
  if (ok_ && current_members() != members_) spoil();
  if (!spoiled_) return false;
  store_sys(*group_.spoiled, waiter_.operation);
  // The next operation overwrites the slot that those who are left read in the last.
  const std::uint64_t start_ns = now_ns();
  Signature other{};
  for (int peer = 0; peer < group_.world_size; ++peer) {
    while (includes(current_members(), peer) && !ArrivedHeaders{group_, operation()}(peer, other)) {
      if (!may_wait(now_ns() - start_ns)) return false;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
  return !group_.status->stops(group_.rank);
}

RankSet Collective::current_members() const {
  return first_ranks(group_.world_size) &
         ~(group_.elastic ? group_.status->rank_mask().masked_ranks() : group_.masked_ranks);
}

/// False if the rank mask has changed, or a peer began under another or has given up.
bool Collective::keeps_members() const {
  Signature other{};
  for (int peer = 0; group_.elastic && peer < group_.world_size; ++peer) {
    if (has(peer) && ArrivedHeaders{group_, operation()}(peer, other) &&
        load_sys(slot(group_.rank).barrier.views[peer]) != members_)
      return false;
  }
  return current_members() == members_;
}

bool Collective::may_wait(std::uint64_t waited_ns, RankSet stalled) {
  return may_keep_waiting(*group_.status, Reporter::kernel(group_.rank), waiter_, waited_ns,
                          [&](int peer, Signature& other) {
                            return !includes(stalled, peer) &&
                                   ArrivedHeaders{group_, waiter_.operation}(peer, other);
                          });
}

bool Collective::barrier() {
  if (!ok_) return false;
  HostBarrier& barrier = slot(std::countr_zero(members_)).barrier;
  const std::uint64_t wanted = waiter_.operation << 32 | ++barriers_;
  const auto behind = [&] {
    RankSet ranks = 0;
    for (int peer = 0; peer < group_.world_size; ++peer) {
      // No rank is more than one barrier ahead.
      if (has(peer) && std::atomic_ref(barrier.reached[peer]).load() - wanted > 1)
        ranks |= only(peer);
    }
    return ranks;
  };

  store_before_loads(barrier.reached[group_.rank], wanted);
  if (behind() == 0) ring(barrier.bell, barrier.sleepers);
  // The bell may ring for ever for others, if this rank has been masked; or never, if one that died
  // was the last to arrive.
  constexpr std::uint64_t kLookIntervalNs = 5'000'000;
  const std::uint64_t start_ns = now_ns();
  for (std::uint64_t looked_ns = start_ns; ok_;) {
    const std::uint32_t bell = load_sys(barrier.bell);
    if (behind() == 0) break;
    if (const std::uint64_t now = now_ns(); now - looked_ns >= kLookIntervalNs) {
      looked_ns = now;
      const bool masks = load_sys(group_.status->masks_lost) != 0;
      ok_ = keeps_members() ? may_wait(now - start_ns, masks ? behind() : 0) : spoil();
    } else {
      wait_for_change(barrier.bell, bell, barrier.sleepers, [](std::uint64_t) { return false; });
    }
  }
  if (ok_ && barriers_ == 1) ok_ = keeps_members() ? peers_agree() : spoil();
  return ok_;
}

bool Collective::peers_agree() {
  for (int peer = 0; peer < group_.world_size; ++peer) {
    Signature other{};
    if (!has(peer) ||
        (ArrivedHeaders{group_, operation()}(peer, other) && other == waiter_.signature))
      continue;
    group_.status->report(Reporter::kernel(group_.rank), waiter_.mismatch(peer, other));
    return false;
  }
  return true;
}

}  // namespace commd::host
