#pragma once

#include "daemon/buffer/reconfiguration.h"

namespace commd::daemon {

/// One worker's request for a change. All but a growth wait until every rank has asked.
class WorkerRequest {
 public:
  WorkerRequest(Services& services, Lock& lock, ManagedBuffer& buffer, const ChangeRequest& request)
      : services_(services), lock_(lock), buffer_(buffer), request_(request) {}

  Outcome run();

 private:
  Outcome carry_out(const Change& change, const Cancelled& cancelled);
  Outcome grow();
  /// Joins the group's CollectiveRequest, and waits for its outcome.
  Outcome await_peers();
  /// Carries out `pending` if every rank has asked, and fails it if that is overdue.
  void try_to_settle(CollectiveRequest& pending);

  Services& services_;
  Lock& lock_;
  ManagedBuffer& buffer_;
  const ChangeRequest& request_;
  const Change& change_ = request_.change;
  const int rank_ = change_.options.participant().rank();
  const std::shared_ptr<WorkerGroup> group_ = buffer_.group();
};

}  // namespace commd::daemon
