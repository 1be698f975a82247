// The registry's buffers whose traffic goes over NCCL.
#include "daemon/registry/registry.h"
#include "kernels/base/fail.h"
#include "kernels/core/fault_report.h"
#include "proto/convert.h"

namespace commd::daemon {

std::string Registry::make_join_token(Caller caller, int nodes) {
  const Lock lock(mutex_);
  require_serving();
  return relays_.make_token(caller.uid, nodes);
}

/// For a record that has its devices. Returns why NCCL must relay it, or nothing.
std::string Registry::choose_path(v1::Record& record) {
  v1::BufferSpec& spec = *record.mutable_spec();
  const std::string gap = find_peer_gap(describe_devices(record));
  if (!gap.empty()) spec.set_no_peer_access(true);
  if (!is_relayed(spec)) return "";
  validate(spec);
  relays_.nccl();
  std::string reason = spec.nodes() > 1 ? fmt::format("it spans {} nodes", spec.nodes()) : "";
  if (!spec.no_peer_access()) return reason;
  return reason + (reason.empty() ? "" : ", and ") +
         (gap.empty() ? "peer access is turned off" : gap);
}

/// For a worker that joins a group which is forming.
void Registry::check_node(const WorkerGroup& group, const Worker& worker) {
  const Join& join = worker.join;
  if (join.node() != group.node()) {
    fail(ErrorCode::kMismatch,
         "rank {} belongs on node {}, but this daemon has ranks of node {}; give each node's "
         "workers consecutive ranks",
         number_of(join), join.node(), group.node());
  }
  relays_.check_token(join.join_token(), worker.caller.uid, join.spec(), join.node());
  for (const auto& peer : group.workers()) {
    if (peer && peer->join.join_token() != join.join_token()) {
      fail(ErrorCode::kMismatch, "ranks {} and {} gave different join tokens",
           number_of(peer->join), number_of(join));
    }
  }
}

void Registry::start_span(Entry& entry, std::shared_ptr<const Lanes> lanes) {
  const WorkerGroup& group = *entry.group;
  Clock::time_point deadline = Clock::time_point::max();
  for (const auto& worker : group.workers()) deadline = std::min(deadline, worker->deadline());
  entry.span = relays_.start(entry.key.name, group.membership, entry.storage, std::move(lanes),
                             group.joins().front().join_token(), deadline);
}

/// Releases the lock meanwhile. The entry must be changing.
void Registry::meet_nodes(Lock& lock, const Entry& entry, const std::string& topic,
                          Clock::time_point deadline) {
  if (!entry.span || entry.record.spec().nodes() <= 1) return;
  const std::shared_ptr<WorkerGroup> group = entry.group;
  {
    const std::shared_ptr<RelayedBuffer> span = entry.span->shared_from_this();
    lock.unlock();
    const std::shared_ptr<void> at_end(&lock, [&](void*) { lock.lock(); });
    span->meet(topic, deadline);
  }
  if (group->has_ended()) fail(ErrorCode::kAborted, "it ended during the change");
}

/// Ends a reset that this node has taken. If the others do not come, the buffer fails again.
void Registry::rejoin(Lock& lock, Entry& entry, const Request& request,
                      const std::function<void()>& finish, std::shared_ptr<const Lanes> lanes,
                      RelayedBuffer::Remains earlier) {
  constexpr std::chrono::seconds kOperatorsTimeout{60};
  const std::shared_ptr<WorkerGroup> group = entry.group;
  entry.span = relays_.start(
      entry.key.name, group->membership, entry.storage, std::move(lanes), request.change.join_token,
      request.change.is_collective() ? request.deadline : Clock::now() + kOperatorsTimeout,
      std::move(earlier));
  finish();
  for (; !group->has_ended() && !entry.span->is_linked(); changed_.wait_for(lock, kCancelCheck)) {
    if (const auto cause = read_cause(group->page().status)) {
      // kUnavailable invites another try, but the token is spent.
      fail(cause->code() == ErrorCode::kUnavailable ? ErrorCode::kAborted : cause->code(), "{}",
           cause->what());
    }
  }
  if (group->has_ended()) fail(ErrorCode::kAborted, "it ended during the reset");
}

}  // namespace commd::daemon
