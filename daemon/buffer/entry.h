#pragma once

#include <memory>
#include <optional>
#include <string>

#include "commd/v1/record.pb.h"
#include "daemon/executor/served_buffer.h"
#include "daemon/group/worker_group.h"
#include "daemon/memory/allowance.h"

namespace commd::daemon {

class RelayedBuffer;

/// A buffer, as the registry holds it.
struct Entry {
  Key key;
  v1::Record record;
  /// Null until all ranks have joined, unless it is persistent; and if allocating it failed.
  std::shared_ptr<Storage> storage{};
  QuotaTracker::Charge charge{};
  Allowance::Hold descriptors{};
  std::shared_ptr<WorkerGroup> group{};
  /// Under daemon launch, while operations can run.
  std::shared_ptr<ServedBuffer> served{};
  /// In its place, if NCCL relays the buffer.
  std::shared_ptr<RelayedBuffer> span{};

  /// A change is waiting for workers.
  bool changing = false;
  /// Workers' requests and masks that wait for it to end. No slow newcomer may hold those up.
  int urgent_requests = 0;
  bool removed = false;
  /// With no session: when to stop waiting for workers that were lost, or that an earlier daemon
  /// had.
  std::optional<Clock::time_point> expires{};
  /// What watchers were told last, less the counts of traffic.
  std::string published{};

  void stop_serving() {
    served.reset();
    span.reset();
  }
  [[nodiscard]] bool awaits_return() const { return !group && record.group_id() != 0; }
  [[nodiscard]] bool is_in_use() const { return group || awaits_return(); }
  [[nodiscard]] bool has_group() const { return group && group->has_started(); }
  [[nodiscard]] v1::Buffer describe() const;
  /// Needs has_group(). Empty if multicast is in use, or was not asked for.
  [[nodiscard]] std::string multicast_obstacle() const;
  /// Needs has_group().
  [[nodiscard]] v1::Dump dump(const std::string& ending) const;
};

}  // namespace commd::daemon
