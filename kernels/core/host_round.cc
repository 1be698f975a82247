#include "kernels/core/host_round.h"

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

bool may_pass_guard(StatusPage& status, const Waiter& waiter, std::int64_t reach_bytes) {
  Fault fault;
  const bool passed = pass_guard(status, waiter, reach_bytes, fault, Pause());
  if (fault.kind != FaultKind::kNone) status.report(Reporter::kernel(waiter.rank), fault);
  return passed;
}

}  // namespace

Visit::Visit(const Group& group, Signature signature, std::int64_t input_bytes,
             std::int64_t reach_bytes)
    : gate_(*group.gate) {
  const Ticket ticket{fetch_add(gate_.ticket, Ticket::kOperation)};
  waiter_ = {group.rank, group.world_size, ticket.operation(),
             signature.after_rejections(ticket.rejections())};
  admitted_ = !ticket.failed() && !group.status->stops(group.rank) &&
              (!ticket.guarded() || may_pass_guard(*group.status, waiter_, reach_bytes));
  if (admitted_) gate_.trail.begin(waiter_.operation, waiter_.signature, input_bytes, now_ns());
}

Visit::~Visit() { fetch_add(gate_.exits, Ticket::kOperation); }

void Visit::note_success() const { gate_.trail.end(waiter_.operation, now_ns()); }

void count_rejection(const Group& group) {
  const Fault fault =
      count_refusal(*group.gate, *group.status, group.rank, group.world_size, Pause());
  if (fault.kind != FaultKind::kNone) group.status->report(Reporter::kernel(group.rank), fault);
}

Round::Round(const Group& group, Signature signature, std::int64_t input_bytes,
             std::int64_t reach_bytes)
    : group_(group), visit_(group, signature, input_bytes, reach_bytes) {
  ok_ = ok_ && has(group.rank);
  for (int peer = 0; ok_ && peer < group.world_size; ++peer) {
    if (!has(peer)) continue;
    store_shared(slot(peer).barrier.views[group.rank], members_);
    slot(peer).headers[group.rank].write(waiter_.operation, waiter_.signature);
  }
}

Round::~Round() {
  if (ok_) visit_.note_success();
}

bool Round::refuse(FaultKind kind, RankSet culprits, std::int64_t first, std::int64_t second) {
  group_.status->report(Reporter::kernel(group_.rank),
                        waiter_.fault(kind, culprits, first, second));
  return ok_ = false;
}

bool Round::spoil() {
  spoiled_ = true;
  return ok_ = false;
}

bool Round::pass_over() {
  // Peers that gave up on the operation, or on this rank, may have overwritten what it has read.
  if (ok_ && current_members() != members_) spoil();
  if (!spoiled_) return false;
  store_shared(*group_.spoiled, waiter_.operation);
  // The next operation overwrites the slot that those who are left read in the last.
  const std::uint64_t start_ns = now_ns();
  Signature other{};
  for (int peer = 0; peer < group_.world_size; ++peer) {
    while (includes(current_members(), peer) && !Greetings{group_, operation()}(peer, other)) {
      if (!may_wait(now_ns() - start_ns)) return false;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
  return !group_.status->stops(group_.rank);
}

RankSet Round::current_members() const {
  return first_ranks(group_.world_size) &
         ~(group_.elastic ? group_.status->roster().outsiders() : group_.outsiders);
}

/// False if the roster has changed, or a peer began under another.
bool Round::keeps_members() const {
  Signature other{};
  for (int peer = 0; group_.elastic && peer < group_.world_size; ++peer) {
    if (has(peer) && Greetings{group_, operation()}(peer, other) &&
        load_shared(slot(group_.rank).barrier.views[peer]) != members_)
      return false;
  }
  return current_members() == members_;
}

bool Round::may_wait(std::uint64_t waited_ns, RankSet stalled) {
  return may_keep_waiting(*group_.status, Reporter::kernel(group_.rank), waiter_, waited_ns,
                          [&](int peer, Signature& other) {
                            return !includes(stalled, peer) &&
                                   Greetings{group_, waiter_.operation}(peer, other);
                          });
}

bool Round::barrier() {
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
    const std::uint32_t bell = load_shared(barrier.bell);
    if (behind() == 0) break;
    if (const std::uint64_t now = now_ns(); now - looked_ns >= kLookIntervalNs) {
      looked_ns = now;
      const bool masks = load_shared(group_.status->masks_lost) != 0;
      ok_ = keeps_members() ? may_wait(now - start_ns, masks ? behind() : 0) : spoil();
    } else {
      wait_for_change(barrier.bell, bell, barrier.sleepers, [](std::uint64_t) { return false; });
    }
  }
  if (ok_ && barriers_ == 1) ok_ = keeps_members() ? peers_agree() : spoil();
  return ok_;
}

bool Round::peers_agree() {
  for (int peer = 0; peer < group_.world_size; ++peer) {
    Signature other{};
    if (!has(peer) || (Greetings{group_, operation()}(peer, other) && other == waiter_.signature))
      continue;
    group_.status->report(Reporter::kernel(group_.rank), waiter_.mismatch(peer, other));
    return false;
  }
  return true;
}

}  // namespace commd::host
