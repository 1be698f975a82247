#include "kernels/core/host_round.h"

#include <chrono>
#include <thread>

#include "kernels/core/host_wait.h"

namespace commd::host {

std::uint64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

namespace {

bool may_pass_guard(StatusPage& status, const Waiter& waiter, std::int64_t reach_bytes) {
  Fault fault;
  const bool passed = pass_guard(status, waiter, reach_bytes, fault, [start_ns = now_ns()] {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    return now_ns() - start_ns;
  });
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
  admitted_ = !ticket.failed() && !group.status->aborted() &&
              (!ticket.guarded() || may_pass_guard(*group.status, waiter_, reach_bytes));
  if (admitted_) gate_.trail.begin(waiter_.operation, waiter_.signature, input_bytes, now_ns());
}

Visit::~Visit() { fetch_add(gate_.exits, Ticket::kOperation); }

void Visit::note_success() const { gate_.trail.end(waiter_.operation, now_ns()); }

void count_rejection(const Group& group) {
  const Ticket ticket{load_shared(group.gate->ticket)};
  fetch_xor(group.gate->ticket, ticket.next_rejection());
  store_shared(group.status->ranks[group.rank].rejections, ticket.rejections() + 1U);
}

Round::Round(const Group& group, Signature signature, std::int64_t input_bytes,
             std::int64_t reach_bytes)
    : group_(group), visit_(group, signature, input_bytes, reach_bytes) {
  for (int peer = 0; ok_ && peer < group.world_size; ++peer) {
    group.slot(peer, waiter_.operation)
        .headers[group.rank]
        .write(waiter_.operation, waiter_.signature);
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

bool Round::barrier() {
  if (!ok_) return false;
  HostBarrier& barrier = group_.slot(0, 0).barrier;
  const std::uint32_t phase = load_shared(barrier.phase);
  if (++std::atomic_ref(barrier.arrivals) == static_cast<std::uint32_t>(group_.world_size)) {
    store_shared(barrier.arrivals, 0U);
    publish_change(barrier.phase, phase + 1, barrier.sleepers);
  } else {
    ok_ = wait_for_change(barrier.phase, phase, barrier.sleepers, [&](std::uint64_t waited_ns) {
      return may_keep_waiting(*group_.status, Reporter::kernel(group_.rank), waiter_, waited_ns,
                              Greetings{group_, waiter_.operation});
    });
  }
  if (ok_ && !compared_) ok_ = compared_ = peers_agree();
  return ok_;
}

bool Round::peers_agree() {
  for (int peer = 0; peer < group_.world_size; ++peer) {
    Signature other{};
    if (Greetings{group_, waiter_.operation}(peer, other) && other == waiter_.signature) continue;
    group_.status->report(Reporter::kernel(group_.rank), waiter_.mismatch(peer, other));
    return false;
  }
  return true;
}

}  // namespace commd::host
