// Resizing, suspending, resuming and resetting the registry's buffers.
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include "daemon/buffer/two_phase_commit.h"
#include "daemon/registry/registry.h"
#include "daemon/spec/sizing.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "kernels/core/trace_range.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

using namespace std::chrono_literals;

// How long a request waits for a passing objection to pass.
constexpr std::chrono::milliseconds kTimeout = 1s;
// How long a forced one looks for a gap in the traffic before it fails the traffic.
constexpr auto kTimeoutWithForce = 200ms;
// How far apart an operator may ask the nodes of a buffer, and how far they may then be in
// preparing.
constexpr auto kOperatorsLag = 10s;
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

v1::ChangeReport report_on(const Entry& entry, const ChangePlan& plan) {
  const int world_size = entry.record.spec().world_size();
  v1::ChangeReport report;
  report.set_needed(plan.needed);
  report.set_bytes_before(entry.storage ? entry.storage->all_bytes() : 0);
  report.set_bytes_after(plan.needed ? total_bytes(plan.layout, world_size)
                                     : report.bytes_before());
  const v1::Buffer buffer = entry.describe();
  for (const v1::Rank& rank : buffer.ranks()) {
    if (plan.needed && (rank.attached() || rank.awaiting_reset())) *report.add_workers() = rank;
  }
  return report;
}

std::int64_t growth_bytes(const Entry& entry, const ChangePlan& plan) {
  const std::int64_t bytes = entry.storage ? entry.storage->rank_bytes() : 0;
  return std::max<std::int64_t>(total_bytes(memory_use(plan.layout)) - bytes, 0);
}

/// The devices of the ranks that have no memory yet.
std::vector<int> of_new_ranks(const Entry& entry, std::vector<int> devices) {
  for (int rank = 0; int& device : devices) {
    if (!includes(entry.record.absent_ranks(), rank++)) device = kNoDevice;
  }
  return devices;
}

}  // namespace

Outcome Registry::change(Caller caller, const Key& key, const Change& change,
                         const Cancelled& cancelled) {
  const TraceRange range("change");
  Lock lock(mutex_);
  const EntryPtr entry = find_visible(caller, key);
  try {
    const auto timeout = change.options.has_participant()
                             ? timeout_of("timeout_ms", change.options.participant().timeout_ms())
                             : kTimeout;
    follow_mask(*entry);
    const Request request{caller, change, cancelled, Clock::now() + timeout};
    return change.options.has_participant() ? take_request(lock, *entry, request)
                                            : carry_out(lock, *entry, request);
  } catch (const Error& error) {
    require_serving();  // If that is the cause, the caller may ask the next daemon.
    spdlog::warn("{}: refused {}: {}", key.label(), caller.label(), error.what());
    throw key.with_context(error);
  }
}

void Registry::await_turn(Lock& lock, Entry& entry, const Cancelled& cancelled, bool is_urgent) {
  entry.urgent_requests += is_urgent ? 1 : 0;
  while (entry.changing && !cancelled()) changed_.wait_for(lock, kCancelCheck);
  entry.urgent_requests -= is_urgent ? 1 : 0;
  require_wanted(cancelled);
}

Outcome Registry::carry_out(Lock& lock, Entry& entry, const Request& request) {
  const Change& change = request.change;
  const bool force = change.may_fail_traffic();
  const bool is_urgent = change.options.has_participant();
  await_turn(lock, entry, request.cancelled, is_urgent);
  const Clock::time_point start = Clock::now();
  for (auto pause = 1ms;; pause = std::min(2 * pause, kCancelCheck)) {
    require_serving();
    if (entry.removed) fail(ErrorCode::kNotFound, "it has been destroyed");
    follow_mask(entry);
    const ChangePlan plan = plan_change(entry, change, platform_.granularity());
    v1::ChangeReport report = report_on(entry, plan);
    const Blockers blockers = attempt(lock, entry, request, plan);
    if (blockers.empty()) {
      if (plan.needed && !change.options.dry_run()) {
        spdlog::info("{}: {} asked to {}{}; done, from {} to {}", entry.key.label(),
                     request.caller.label(), change.label(), force ? ", by force" : "",
                     human_bytes(report.bytes_before()), human_bytes(report.bytes_after()));
      }
      follow_mask(entry);
      publish(entry);
      return {entry.describe(), report};
    }

    const auto waited = Clock::now() - start;
    // Operations that force has failed may take a while to notice.
    const bool out_of_time = all_are(blockers, Blocker::kPassing)
                                 ? Clock::now() >= request.deadline
                                 : waited >= (force ? 3 : 1) * kTimeout;
    if (out_of_time || request.cancelled() ||
        std::ranges::count(blockers, Blocker::kLasting, &Blocker::kind) > 0) {
      if (!change.options.dry_run()) refuse_change(change, blockers);
      for (const Blocker& blocker : blockers) report.add_objections(blocker.text);
      return {entry.describe(), report};
    }
    if (force && waited >= kTimeoutWithForce && entry.group &&
        all_are(blockers, Blocker::kTraffic)) {
      entry.group->abort(change.kind == Change::kReset ? FaultKind::kReset : FaultKind::kSuspended);
    }
    changed_.wait_for(lock, pause, [] { return false; });
    await_turn(lock, entry, request.cancelled, is_urgent);
  }
}

/// One try. With no objection, the change has been made, or for a dry run would have been.
Blockers Registry::attempt(Lock& lock, Entry& entry, const Request& request,
                           const ChangePlan& plan) {
  const Change& change = request.change;
  if (entry.awaits_return())
    return {{Blocker::kPassing, "its workers are not back since the daemon restarted"}};
  if (!plan.needed) return {};
  if (change.kind == Change::kReset) {
    relays_.check_token(change.join_token, request.caller.uid, entry.record.spec(),
                        entry.group->node());
  }
  Blockers blockers = entry.group ? find_blockers(entry, change, plan) : Blockers();
  const bool dry_run = change.options.dry_run();
  if (dry_run && change.may_fail_traffic()) {
    std::erase_if(blockers,
                  [](const Blocker& blocker) { return blocker.kind == Blocker::kTraffic; });
  }
  if (!all_are(blockers, Blocker::kTraffic)) return blockers;

  // Before force fails any traffic for it.
  const std::int64_t rank_bytes = growth_bytes(entry, plan);
  const std::vector<int> devices = devices_of(plan.record);
  quotas_.require_room(entry.record.owner_uid(), devices, rank_bytes);
  quotas_.require_room(entry.record.owner_uid(), of_new_ranks(entry, devices),
                       total_bytes(memory_use(plan.layout)));
  const int world_size = entry.record.spec().world_size();
  descriptors_.require(
      entry.record.owner_uid(),
      count_descriptors(plan.layout, world_size) -
          (entry.storage ? count_descriptors(entry.storage->layout(), world_size) : 0));
  if (entry.has_group()) require_addresses(*entry.group, plan);
  if (dry_run || !blockers.empty()) {
    platform_.check_room(rank_bytes * world_size);
    return blockers;
  }
  if (entry.has_group()) return change_group(lock, entry, request, plan);
  change_idle(entry, plan);
  return {};
}

void Registry::change_idle(Entry& entry, const ChangePlan& plan) {
  std::shared_ptr<Storage> storage =
      entry.storage ? entry.storage->changed(devices_of(entry.record), plan.layout, 0)
                    : Storage::create(platform_, devices_of(entry.record), plan.layout);
  records_.save(plan.record);
  entry.record = plan.record;
  set_storage(entry, std::move(storage));
}

/// Returns what the workers objected to; nothing if the change was made.
Blockers Registry::change_group(Lock& lock, Entry& entry, const Request& request,
                                const ChangePlan& plan) {
  const Change& change = request.change;
  entry.changing = true;
  const std::shared_ptr<void> at_end(&entry, [&](void*) {
    entry.changing = false;
    // As it is now, whether or not the change was saved, or made.
    if (!entry.removed) try_save(entry);
    changed_.notify_all();
  });
  const std::shared_ptr<WorkerGroup> group = entry.group;
  const bool resets = change.kind == Change::kReset;
  const bool relayed = is_relayed(plan.record.spec());
  if (!resets) {
    meet_nodes(lock, entry, change.label(),
               std::max(request.deadline, Clock::now() + kOperatorsLag));
  }
  const std::vector<int> devices = devices_of(plan.record);
  const uid_t owner = entry.record.owner_uid();
  std::array reserved{
      quotas_.charge(owner, devices, growth_bytes(entry, plan)),
      quotas_.charge(owner, of_new_ranks(entry, devices), total_bytes(memory_use(plan.layout)))};
  const std::shared_ptr<Storage> storage =
      entry.storage->changed(devices, plan.layout, plan.incoming);

  v1::Membership next = group->membership;
  *next.mutable_spec() = plan.record.spec();
  *next.mutable_layout() = plan.layout;
  *next.mutable_device_uuids() = plan.record.device_uuids();
  next.set_suspended(plan.record.suspended());
  next.set_generation(next.generation() + (resets ? 1 : 0));
  next.set_joint_changes(next.joint_changes() + (change.is_collective() ? 1 : 0));
  if (!change.group_token.empty()) next.mutable_job()->set_group_token(change.group_token);
  Past past{resets ? entry.dump("it was reset") : v1::Dump(), 0};

  std::vector<Join> joins = group->joins();
  for (const auto& worker : group->replacements) {
    if (worker && includes(plan.incoming, worker->rank())) joins.at(worker->rank()) = worker->join;
  }
  const bool serves =
      next.launch() == v1::LAUNCH_DAEMON && !next.suspended() && (resets || !group->has_failed());
  const GpuShare share =
      serves || change.add != 0 ? choose_for(plan.record, next.launch(), joins).share : GpuShare();
  std::shared_ptr<ServedBuffer> served =
      serves && !relayed
          ? executor_.load(storage, entry.key.label(), share, shape_of(next.spec()),
                           plan.layout.slot().kept() > 0 ? entry.served.get() : nullptr)
          : nullptr;
  std::shared_ptr<const Lanes> lanes =
      serves && relayed ? relays_.load(storage, next, share) : nullptr;

  TwoPhaseCommit two_phase(group, std::move(next), plan.incoming, tokens_, lock, changed_);
  Blockers blockers = two_phase.bring_in_newcomers(
      storage, change.is_collective() ? request.deadline : Clock::time_point::max(),
      [&] { return entry.urgent_requests > 0 || request.cancelled(); });
  if (blockers.empty()) blockers = two_phase.prepare(storage, plan, change);
  if (blockers.empty()) blockers = two_phase.hold();
  if (blockers.empty()) blockers = find_memory_in_use(entry, change, plan);
  if (!blockers.empty()) return blockers;
  require_wanted(request.cancelled);
  // Workers tell the next daemon of any other change.
  if (entry.record.persistent() && !resets && !change.options.has_participant())
    records_.save(plan.record);
  note_fault(entry);
  RelayedBuffer::Remains earlier;
  if (resets) {
    if (entry.span) earlier = std::exchange(entry.span, nullptr)->stop();
  } else {
    meet_nodes(lock, entry, "finish the " + change.label(), Clock::now() + kNodesLag);
  }
  const auto take = [&] { return two_phase.commit(); };
  if (!(entry.span ? entry.span->hand_over(lanes, take)
                   : executor_.hand_over(entry.served.get(), served.get(), take))) {
    if (entry.span) {
      const Error error(ErrorCode::kTimeout,
                        "a worker gave up on a change that other nodes may have made; reset it");
      entry.span->fail_buffer(error);
      throw Error(error);
    }
    if (relayed) group->abort(FaultKind::kReset);
    fail(ErrorCode::kTimeout, "a worker gave up waiting for the daemon, so nothing was changed");
  }

  entry.served = std::move(served);
  entry.record = plan.record;
  reserved = {};
  set_storage(entry, storage);
  if (resets) remember(std::move(past));
  try_save(entry);
  const auto finish = [&] { two_phase.finish(); };
  relayed&& resets ? rejoin(lock, entry, request, finish, std::move(lanes), std::move(earlier))
                   : finish();
  return {};
}

}  // namespace commd::daemon
