// Changes that workers ask for. All but a growth wait until every rank has asked.
#include "daemon/buffer/growth_log.h"
#include "daemon/registry/registry.h"
#include "kernels/base/fail.h"
#include "kernels/core/names.h"

namespace commd::daemon {
namespace {

/// How long a shrink waits for a peer that may have taken it for a growth.
constexpr std::chrono::seconds kDoubtfulTimeout{2};

/// An operation that waits for one of these ranks would wait for ever, and so fails.
void show_pending(WorkerGroup& group) {
  const CollectiveRequest* pending = group.pending.get();
  const bool waits = pending != nullptr && !pending->underway && pending->change.is_joint_reset();
  store_sys(group.page().status.resetting, waits ? pending->arrived : 0);
  group.expected_token = pending != nullptr ? pending->change.group_token : "";
}

void dissolve(WorkerGroup& group, const CollectiveRequest& pending) {
  if (group.pending.get() == &pending) group.pending.reset();
  show_pending(group);
}

/// Counts out the ranks whose callers have given up. A rank that asks again has, though the daemon
/// may not have heard of that yet.
void drop_given_up(WorkerGroup& group, int asking_rank = -1) {
  const std::shared_ptr<CollectiveRequest> pending = group.pending;
  if (!pending || pending->underway) return;
  std::erase_if(pending->requests, [&](const auto& request) {
    const bool has_given_up = request.first == asking_rank || (*request.second)();
    if (has_given_up) pending->arrived &= ~only(request.first);
    return has_given_up;
  });
  pending->arrived == 0 ? dissolve(group, *pending) : show_pending(group);
}

/// Counts a rank in, and fails all of them if it asks for something else.
void add_rank(CollectiveRequest& pending, const WorkerGroup& group, const Change& change) {
  const int rank = change.options.participant().rank();
  const Change& first = pending.change;
  if (first.label() != change.label()) {
    pending.error.emplace(ErrorCode::kMismatch,
                          fmt::format("{} asked to {}, but rank {} to {}",
                                      name_ranks(pending.arrived, group.first_rank()),
                                      first.label(), group.first_rank() + rank, change.label()));
  } else if (first.join_token != change.join_token || first.group_token != change.group_token) {
    pending.error.emplace(ErrorCode::kMismatch, "its ranks gave different join tokens or groups");
  }
  pending.arrived |= only(rank);
}

}  // namespace

Outcome Registry::take_request(Lock& lock, Entry& entry, const Request& request) {
  const Change& change = request.change;
  const v1::ChangeOptions::Participant& participant = change.options.participant();
  const int rank = participant.rank();
  const std::shared_ptr<WorkerGroup> group = entry.group;
  if (!entry.has_group() || group->membership.group_id() != participant.group_id() || rank < 0 ||
      rank >= group->world_size() || !includes(group->attached(), rank)) {
    fail(ErrorCode::kUnavailable, "this rank is not attached to the daemon");
  }
  if (change.options.dry_run()) return carry_out(lock, entry, request);
  if (!change.is_collective()) return grow(lock, entry, request);

  // A rank that is released from one request may bring its next before the first is wound up.
  while (group->pending && group->pending->underway) {
    require_wanted(request.cancelled);
    changed_.wait_for(lock, kCancelCheck);
  }
  if (group->has_ended()) fail(ErrorCode::kAborted, "it was destroyed while in use");
  require_wanted(request.cancelled);
  drop_given_up(*group, rank);
  // The last daemon made the change, and did not live to say so.
  if (participant.has_joint_changes() &&
      participant.joint_changes() < group->membership.joint_changes())
    return {entry.describe(), {}};
  if (!entry.changing && !plan_change(entry, change, platform_.granularity()).needed)
    return carry_out(lock, entry, request);

  if (const auto other = group->pending; other && other->change.label() != change.label()) {
    if (find_precedent(*group, other->change, only(rank)) != Precedent::kNone) {
      other->gave_way = true;
      dissolve(*group, *other);
    } else if (find_precedent(*group, change, other->arrived) != Precedent::kNone) {
      return grow(lock, entry, request);
    }
  }
  return gather(lock, entry, request);
}

Outcome Registry::grow(Lock& lock, Entry& entry, const Request& request) {
  Change growth = request.change;
  growth.sizes.set_grow_only(true);
  if (entry.has_group()) note_growth(*entry.group, growth);
  return carry_out(lock, entry, {request.caller, growth, request.cancelled, request.deadline});
}

Outcome Registry::gather(Lock& lock, Entry& entry, const Request& request) {
  const std::shared_ptr<WorkerGroup> group = entry.group;
  const int rank = request.change.options.participant().rank();
  if (!group->pending)
    group->pending = std::make_shared<CollectiveRequest>(CollectiveRequest{request.change});
  const std::shared_ptr<CollectiveRequest> pending = group->pending;
  add_rank(*pending, *group, request.change);
  const decltype(pending->requests)::value_type own(rank, &request.cancelled);
  pending->requests.insert(own);
  const std::shared_ptr<void> at_end(&lock, [&](void*) { pending->requests.erase(own); });

  const auto is_open = [&] { return !pending->outcome && !pending->error && !pending->gave_way; };
  while (is_open()) {
    drop_given_up(*group);
    if (!pending->requests.contains(own))
      fail(ErrorCode::kAborted, "rank {} gave up", group->first_rank() + rank);
    if (!pending->underway) advance(lock, entry, *group, request, *pending);
    if (is_open()) changed_.wait_for(lock, kCancelCheck);
  }
  dissolve(*group, *pending);
  changed_.notify_all();
  if (pending->error) throw Error(*pending->error);
  return pending->gave_way ? grow(lock, entry, request) : pending->outcome.value_or(Outcome());
}

/// Settles the gathering if it can be.
void Registry::advance(Lock& lock, Entry& entry, WorkerGroup& group, const Request& request,
                       CollectiveRequest& pending) {
  const Change& change = request.change;
  const Cancelled any_cancelled = [&] {
    return std::ranges::any_of(pending.requests, [](const auto& one) { return (*one.second)(); });
  };
  try {
    if (group.has_ended()) fail(ErrorCode::kAborted, "it was destroyed while in use");
    follow_mask(entry);
    const ChangePlan plan = plan_change(entry, change, platform_.granularity());
    const RankSet silent = (group.attached() | group.absent()) & ~pending.arrived;
    const RankSet unreplaced = group.unreplaced(plan.incoming);
    pending.newcomers |= change.add & group.waiting();
    if ((unreplaced & pending.newcomers) != 0 && silent == 0) {
      fail(ErrorCode::kAborted, "the worker that was to be {} went away",
           name_ranks(unreplaced & pending.newcomers));
    }
    const bool hopeless = change.kind != Change::kReset && group.vacant() != 0;
    const Precedent precedent = find_precedent(group, change, silent);
    const bool is_late = Clock::now() >= request.deadline;
    if (precedent == Precedent::kCertain ||
        (precedent == Precedent::kPossible &&
         (is_late || Clock::now() >= pending.since + kDoubtfulTimeout))) {
      pending.gave_way = true;
      // An operator may have done it meanwhile.
    } else if (((silent | unreplaced) == 0 || hopeless || (!plan.needed && !entry.changing)) &&
               !any_cancelled()) {
      pending.underway = true;
      show_pending(group);
      pending.outcome =
          carry_out(lock, entry, {request.caller, change, any_cancelled, request.deadline});
    } else if (is_late && silent != 0) {
      fail(ErrorCode::kTimeout, "{} did not ask to {} in time; every rank must", group.name(silent),
           change.label());
    } else if (is_late && (unreplaced & group.enrolled()) != 0) {
      fail(ErrorCode::kTimeout, "no worker joined in time in place of {}", group.name(unreplaced));
    } else if (is_late && unreplaced != 0) {
      fail(ErrorCode::kTimeout, "no worker joined in time as {}", name_ranks(unreplaced));
    }
    show_pending(group);
  } catch (const Error& error) {
    pending.error = error;
  }
}

}  // namespace commd::daemon
