#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/group.h"
#include "kernels/core/verdict.h"

namespace commd::host {

/// Takes the next operation number.
Ticket take_ticket(Gate& gate);

/// Counts a call that this rank refused, so that no peer waits for it.
void count_rejection(const Group& group);

/// Applies judge_wait() and reports its fault, if any. True if the wait may go on.
template <class Arrived>
bool may_keep_waiting(StatusPage& status, int reporter, const Waiter& waiter,
                      std::uint64_t waited_ns, Arrived arrived) {
  if (status.aborted()) return false;
  const Fault fault = judge_wait(status, waiter, waited_ns, arrived);
  if (fault.kind != FaultKind::kNone) status.report(reporter, fault);
  return fault.kind == FaultKind::kNone;
}

/// One operation of one rank, on the calling thread. A rank writes only its own slot, and peers
/// read it after a barrier.
class Round {
 public:
  Round(const Group& group, Signature signature);

  [[nodiscard]] bool ok() const { return ok_; }
  [[nodiscard]] std::byte* payload(int owner) const {
    return group_.slot(owner, waiter_.operation).payload();
  }

  /// The first one also checks that all ranks make the same call, so every operation needs one.
  bool barrier();

 private:
  bool peers_agree();

  Group group_;
  Waiter waiter_{};
  bool ok_ = false;
  bool compared_ = false;
};

}  // namespace commd::host
