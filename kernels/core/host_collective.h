#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/base/interruption.h"
#include "kernels/core/group.h"
#include "kernels/core/wait_checks.h"

namespace commd::host {

std::uint64_t now_ns();

/// One operation's stay inside its rank's gate.
class Visit {
 public:
  /// `extent_bytes` is as for pass_guard().
  Visit(const Group& group, Signature signature, std::int64_t input_bytes,
        std::int64_t extent_bytes);
  ~Visit();
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;

  /// If not, the operation must not touch the buffer's memory.
  [[nodiscard]] bool admitted() const { return admitted_; }
  [[nodiscard]] const Waiter& waiter() const { return waiter_; }
  void note_success() const;

 private:
  Gate& gate_;
  Waiter waiter_{};
  bool admitted_ = false;
};

/// Counts a call that this rank refused, so that no peer waits for it.
void count_rejection(const Group& group);

/// Applies judge_wait() and reports its fault, if any. True if the wait may go on.
template <class Arrived>
bool may_keep_waiting(StatusPage& status, int reporter, const Waiter& waiter,
                      std::uint64_t waited_ns, Arrived arrived) {
  if (status.aborted()) return false;
  if (std::chrono::nanoseconds(waited_ns) >= Interruption::kInterval &&
      Interruption::is_requested()) {
    status.abandon(reporter, waiter.rank, waiter.world_size);
    return false;
  }
  const Fault fault = judge_wait(status, waiter, waited_ns, arrived);
  if (fault.kind != FaultKind::kNone) status.report(reporter, fault);
  status.apply_mask_request(waiter.rank);
  return fault.kind == FaultKind::kNone;
}

/// One operation of one rank, on the calling thread. A rank writes only its own slot, and peers
/// read it after a barrier.
class Collective {
 public:
  Collective(const Group& group, Signature signature, std::int64_t input_bytes,
             std::int64_t extent_bytes);
  ~Collective();
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;

  [[nodiscard]] bool ok() const { return ok_; }
  [[nodiscard]] RankSet members() const { return members_; }
  [[nodiscard]] bool has(int peer) const { return includes(members_, peer); }
  [[nodiscard]] std::byte* payload(int owner) const { return slot(owner).payload(); }
  [[nodiscard]] Slot& slot(int owner) const { return group_.slot(owner, waiter_.operation); }
  [[nodiscard]] std::uint64_t operation() const { return waiter_.operation; }

  /// Fails the operation for what this rank has found. Returns false.
  bool refuse(FaultKind kind, RankSet culprits, std::int64_t first = 0, std::int64_t second = 0);

  /// Likewise, for a peer or a handle that has other members. The buffer does not fail.
  bool spoil();

  /// Ends an operation that may be spoiled: one in which a member dropped out. True if it was, and
  /// the buffer goes on.
  bool pass_over();

  /// Fails the operation if any rank has given up. One that has may have taken back what it showed.
  bool observe_failure() { return ok_ = ok_ && !group_.status->aborted(); }

  /// The first one also checks that all ranks make the same call, so every operation needs one.
  bool barrier();

 private:
  bool peers_agree();
  [[nodiscard]] RankSet current_members() const;
  [[nodiscard]] bool keeps_members() const;
  /// `stalled` count as missing, even if they have begun the operation.
  bool may_wait(std::uint64_t waited_ns, RankSet stalled = 0);

  Group group_;
  Visit visit_;
  const Waiter& waiter_ = visit_.waiter();
  bool ok_ = visit_.admitted();
  RankSet members_ = current_members();
  std::uint32_t barriers_ = 0;
  bool spoiled_ = false;
};

}  // namespace commd::host
