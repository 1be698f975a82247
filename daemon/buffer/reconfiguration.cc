#include "daemon/buffer/reconfiguration.h"

#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include "daemon/buffer/placement.h"
#include "daemon/buffer/two_phase_commit.h"
#include "daemon/spec/sizing.h"
#include "kernels/base/text.h"
#include "kernels/core/fault_report.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

using namespace std::chrono_literals;
using State = ManagedBuffer::State;

// How long a forced change looks for a gap in the traffic before it fails the traffic.
constexpr auto kTimeoutWithForce = 200ms;
// How far apart an operator may ask the nodes of a buffer, for a change and for a reset.
constexpr auto kOperatorsLag = 10s;
constexpr auto kOperatorsResetLag = 60s;
// How far apart the nodes may be in preparing.
constexpr auto kNodesLag = 5s;

bool all_are(const Blockers& blockers, Blocker::Kind kind) {
  return std::ranges::count(blockers, kind, &Blocker::kind) == std::ssize(blockers);
}

[[noreturn]] void refuse_change(const Change& change, const Blockers& blockers) {
  std::vector<std::string> texts;
  for (const Blocker& blocker : blockers) texts.push_back(blocker.text);
  const bool can_force = all_are(blockers, Blocker::kTraffic) && !change.options.force() &&
                         !change.is_collective() && change.add == 0;
  fail(ErrorCode::kConflict, "cannot {}: {}{}", change.label(), fmt::join(texts, "; "),
       can_force ? "; pause the traffic, or force it" : "");
}

}  // namespace

Outcome Reconfiguration::run() {
  const bool force = change_.may_fail_traffic();
  const bool is_urgent = change_.options.has_participant();
  buffer_.await_turn(lock_, request_.cancelled, is_urgent);
  const Clock::time_point start = Clock::now();
  for (auto pause = 1ms;; pause = std::min(2 * pause, kCancelCheck)) {
    services_.require_serving();
    if (buffer_.is(State::kRemoved)) fail(ErrorCode::kNotFound, "it has been destroyed");
    buffer_.follow_mask();
    plan_ = plan_change(buffer_, change_, services_.platform.granularity());
    v1::ChangeReport report = make_report();
    const Blockers blockers = attempt();
    if (blockers.empty()) {
      if (plan_.needed && !change_.options.dry_run()) {
        spdlog::info("{}: {} asked to {}{}; done, from {} to {}", buffer_.key().label(),
                     request_.caller.label(), change_.label(), force ? ", by force" : "",
                     human_bytes(report.bytes_before()), human_bytes(report.bytes_after()));
      }
      buffer_.follow_mask();
      buffer_.publish();
      return {buffer_.describe(), report};
    }

    const auto waited = Clock::now() - start;
    // Operations that force has failed may take a while to notice.
    const bool out_of_time = all_are(blockers, Blocker::kPassing)
                                 ? Clock::now() >= request_.deadline
                                 : waited >= (force ? 3 : 1) * kOperatorsTimeout;
    if (out_of_time || request_.cancelled() ||
        std::ranges::count(blockers, Blocker::kLasting, &Blocker::kind) > 0) {
      if (!change_.options.dry_run()) refuse_change(change_, blockers);
      for (const Blocker& blocker : blockers) report.add_objections(blocker.text);
      return {buffer_.describe(), report};
    }
    if (force && waited >= kTimeoutWithForce && buffer_.group() &&
        all_are(blockers, Blocker::kTraffic))
      buffer_.group()->abort(resets_ ? FaultKind::kReset : FaultKind::kSuspended);
    services_.changed.wait_for(lock_, pause, [] { return false; });
    buffer_.await_turn(lock_, request_.cancelled, is_urgent);
  }
}

v1::ChangeReport Reconfiguration::make_report() const {
  const v1::Buffer buffer = buffer_.describe();
  v1::ChangeReport report;
  report.set_needed(plan_.needed);
  report.set_bytes_before(buffer.total_bytes());
  report.set_bytes_after(plan_.needed ? total_bytes(plan_.layout, buffer.ranks_size())
                                      : report.bytes_before());
  for (const v1::Rank& rank : buffer.ranks()) {
    if (plan_.needed && (rank.attached() || rank.awaiting_reset())) *report.add_workers() = rank;
  }
  return report;
}

Blockers Reconfiguration::attempt() {
  if (buffer_.is(State::kAwaitingWorkers))
    return {{Blocker::kPassing, "its workers are not back since the daemon restarted"}};
  if (!plan_.needed) return {};
  if (resets_) {
    services_.relays.check_token(change_.join_token, request_.caller.uid, buffer_.record().spec(),
                                 buffer_.group()->node());
  }
  Blockers blockers = buffer_.group() ? find_blockers(buffer_, change_, plan_) : Blockers();
  const bool dry_run = change_.options.dry_run();
  if (dry_run && change_.may_fail_traffic())
    std::erase_if(blockers, [](const Blocker& one) { return one.kind == Blocker::kTraffic; });
  if (!all_are(blockers, Blocker::kTraffic)) return blockers;

  // The limits are checked before force fails any traffic for the change.
  buffer_.require_room(plan_.record, plan_.layout);
  if (buffer_.has_started()) require_addresses(*buffer_.group(), plan_);
  if (dry_run || !blockers.empty()) {
    const v1::ChangeReport report = make_report();
    services_.platform.check_room(report.bytes_after() - report.bytes_before());
    return blockers;
  }
  const auto turn = buffer_.take_turn();
  if (buffer_.has_started()) return change_group();
  change_idle();
  return {};
}

void Reconfiguration::change_idle() {
  ManagedBuffer::Reservation memory = buffer_.reserve(&lock_, plan_.record, plan_.layout);
  if (plan_.record.persistent()) services_.records.save(plan_.record);
  buffer_.commit(plan_.record, std::move(memory));
}

Blockers Reconfiguration::change_group() {
  const std::shared_ptr<WorkerGroup> group = buffer_.group();
  const std::shared_ptr<DataPath> path = buffer_.data_path();
  const auto agree = [&](const std::string& topic, Clock::time_point deadline) {
    if (resets_ || plan_.record.spec().nodes() <= 1) return;
    path->agree(lock_, topic, deadline);
    buffer_.require_unchanged(group.get());
  };
  const auto members = [&] {
    return std::pair(group->attached(), group->page().status.rank_mask().bits);
  };
  const auto planned_for = members();
  const v1::Membership next = next_membership();
  const GpuShare share = next_share();
  agree(change_.label(), std::max(request_.deadline, Clock::now() + kOperatorsLag));
  ManagedBuffer::Reservation memory =
      buffer_.reserve(&lock_, plan_.record, plan_.layout, plan_.incoming);
  const bool can_run = !plan_.record.suspended() && (resets_ || !group->has_failed());
  DataPath::Loaded loaded = path->load(lock_, memory.storage, next, share, can_run);
  buffer_.require_unchanged(group.get());
  // Loading and freeing wait for any buffer's kernel that a silent node holds up.
  const auto longest_kernel = services_.config.node_timeout + kNodesLag;
  agree("prepare the " + change_.label(), Clock::now() + longest_kernel);
  const v1::Dump past = resets_ ? buffer_.dump("it was reset") : v1::Dump();

  TwoPhaseCommit workers(group, next, plan_.incoming, services_.tokens, lock_, services_.changed);
  Blockers blockers = workers.bring_in_newcomers(
      memory.storage, change_.is_collective() ? request_.deadline : Clock::time_point::max(),
      [&] { return buffer_.has_urgent_requests() || request_.cancelled(); });
  if (members() != planned_for) return {{Blocker::kPassing, "it lost a member meanwhile"}};
  if (blockers.empty()) blockers = workers.prepare(memory.storage, plan_, change_);
  if (blockers.empty()) blockers = workers.hold();
  if (blockers.empty()) blockers = find_memory_in_use(buffer_, change_, plan_);
  if (!blockers.empty()) return blockers;
  require_wanted(request_.cancelled);

  // An operator's change must be on disk first. Workers tell the next daemon of any other.
  if (plan_.record.persistent() && !resets_ && !change_.options.has_participant())
    services_.records.save(plan_.record);
  const absl::Cleanup save_outcome = [&] {
    if (!buffer_.is(State::kRemoved)) services_.records.save_when_possible(buffer_.record());
  };
  buffer_.note_fault();
  agree("finish the " + change_.label(), Clock::now() + kNodesLag);
  if (!path->hand_over(loaded, resets_, [&] { return workers.commit(); })) {
    if (is_relayed(plan_.record.spec())) group->abort(FaultKind::kReset);
    fail(ErrorCode::kTimeout, "a worker gave up waiting for the daemon, so nothing was changed");
  }
  buffer_.commit(plan_.record, std::move(memory));
  if (resets_) {
    services_.events.remember(past, 0);
    path->restart(loaded, group->membership, change_.join_token,
                  change_.is_collective() ? request_.deadline : Clock::now() + kOperatorsResetLag);
  }
  workers.finish();
  await_link(*group, *path);
  // Its caller may be about to use the memory that it gives up.
  for (const auto until = Clock::now() + longest_kernel;
       services_.executor.is_freeing() && Clock::now() < until;)
    services_.changed.wait_for(lock_, 1ms);
  return {};
}

v1::Membership Reconfiguration::next_membership() const {
  v1::Membership next = buffer_.group()->membership;
  *next.mutable_spec() = plan_.record.spec();
  *next.mutable_layout() = plan_.layout;
  *next.mutable_device_uuids() = plan_.record.device_uuids();
  next.set_suspended(plan_.record.suspended());
  next.set_generation(next.generation() + (resets_ ? 1 : 0));
  next.set_joint_changes(next.joint_changes() + (change_.is_collective() ? 1 : 0));
  if (!change_.group_token.empty()) next.mutable_job()->set_group_token(change_.group_token);
  return next;
}

GpuShare Reconfiguration::next_share() const {
  const WorkerGroup& group = *buffer_.group();
  const v1::Launch launch = group.membership.launch();
  // After a restart, a failed group may lack the joins of ranks that have gone.
  const bool is_needed = launch == v1::LAUNCH_DAEMON && (resets_ || !group.has_failed());
  if (!is_needed && change_.add == 0) return {};
  std::vector<Join> joins = group.joins();
  for (const auto& worker : group.replacements) {
    if (worker && includes(plan_.incoming, worker->rank())) joins.at(worker->rank()) = worker->join;
  }
  return choose_launch(services_.platform, plan_.record, launch, joins).share;
}

void Reconfiguration::await_link(const WorkerGroup& group, const DataPath& path) {
  if (!resets_ || !is_relayed(plan_.record.spec())) return;
  for (; !group.has_ended() && !path.is_linked(); services_.wait(lock_)) {
    if (const auto cause = read_cause(group.page().status)) {
      // kUnavailable would invite another try, but the join token is spent.
      fail(cause->code() == ErrorCode::kUnavailable ? ErrorCode::kAborted : cause->code(), "{}",
           cause->what());
    }
  }
  if (group.has_ended()) fail(ErrorCode::kAborted, "it ended during the reset");
}

}  // namespace commd::daemon
