#pragma once

#include "daemon/buffer/change.h"

namespace commd::daemon {

struct ChangeRequest {
  Caller caller;
  const Change& change;
  const Cancelled& cancelled;
  Clock::time_point deadline;  ///< For ranks that are late or away.
};

/// One resize, suspend, resume or reset of one buffer, from its plan to its commit.
class Reconfiguration {
 public:
  Reconfiguration(Services& services, Lock& lock, ManagedBuffer& buffer,
                  const ChangeRequest& request)
      : services_(services), lock_(lock), buffer_(buffer), request_(request) {}

  /// Tries again for as long as the blockers may pass, and then throws kConflict with them. A dry
  /// run reports them instead.
  Outcome run();

 private:
  /// With no blocker, the change has been made, or for a dry run would have been.
  Blockers attempt();
  void change_idle();
  Blockers change_group();
  [[nodiscard]] v1::ChangeReport make_report() const;
  [[nodiscard]] v1::Membership next_membership() const;
  /// How the ranks will share GPUs. Throws if the newcomers do not fit.
  [[nodiscard]] GpuShare next_share() const;
  void await_link(const WorkerGroup& group, const DataPath& path);

  Services& services_;
  Lock& lock_;
  ManagedBuffer& buffer_;
  const ChangeRequest& request_;
  const Change& change_ = request_.change;
  const bool resets_ = change_.kind == Change::kReset;
  ChangePlan plan_;
};

}  // namespace commd::daemon
