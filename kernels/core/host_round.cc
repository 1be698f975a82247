#include "kernels/core/host_round.h"

#include "kernels/core/host_wait.h"

namespace commd::host {

Ticket take_ticket(Gate& gate) {
  return {std::atomic_ref(gate.ticket).fetch_add(Ticket::kOperation)};
}

void count_rejection(const Group& group) {
  const Ticket ticket{load_shared(group.gate->ticket)};
  std::atomic_ref(group.gate->ticket).fetch_xor(ticket.next_rejection());
  store_shared(group.status->ranks[group.rank].rejections, ticket.rejections() + 1U);
}

Round::Round(const Group& group, Signature signature) : group_(group) {
  const Ticket ticket = take_ticket(*group.gate);
  waiter_ = {group.rank, group.world_size, ticket.operation(),
             signature.after_rejections(ticket.rejections())};
  ok_ = ticket.open() && !group.status->aborted();
  for (int peer = 0; ok_ && peer < group.world_size; ++peer) {
    group.slot(peer, waiter_.operation)
        .headers[group.rank]
        .write(waiter_.operation, waiter_.signature);
  }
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
