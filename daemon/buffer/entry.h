#pragma once

#include <memory>
#include <optional>
#include <string>

#include "commd/v1/record.pb.h"
#include "daemon/executor/served_buffer.h"
#include "daemon/group/session.h"
#include "daemon/memory/allowance.h"

namespace commd::daemon {

class Span;

/// A buffer, as the registry holds it.
struct Entry {
  Key key;
  v1::Record record;
  /// Null until all ranks have joined, unless it is persistent; and if allocating it failed.
  std::shared_ptr<Storage> storage{};
  Ledger::Charge charge{};
  Allowance::Hold descriptors{};
  std::shared_ptr<Session> session{};
  /// Under daemon launch, while operations can run.
  std::shared_ptr<ServedBuffer> served{};
  /// In its place, if NCCL relays the buffer.
  std::shared_ptr<Span> span{};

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
  [[nodiscard]] bool awaits_return() const { return !session && record.group_id() != 0; }
  [[nodiscard]] bool is_in_use() const { return session || awaits_return(); }
  [[nodiscard]] bool has_group() const { return session && session->has_started(); }
  [[nodiscard]] v1::Buffer describe() const;
  /// Needs has_group(). Empty if multicast is in use, or was not asked for.
  [[nodiscard]] std::string multicast_obstacle() const;
  /// Needs has_group().
  [[nodiscard]] v1::Dump dump(const std::string& ending) const;
};

}  // namespace commd::daemon
