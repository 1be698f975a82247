#include "daemon/buffer/worker_request.h"

#include "daemon/buffer/growth_log.h"
#include "kernels/core/names.h"

namespace commd::daemon {

/// The ranks of a group that have asked for one change so far.
struct CollectiveRequest {
  Change change;
  RankSet arrived = 0;
  RankSet newcomers = 0;  ///< That have been seen waiting.
  bool underway = false;
  bool became_growth = false;  ///< It was a shrink, which a peer had taken for a growth.
  Clock::time_point since = Clock::now();
  /// The rank of each request that waits in it, and how to tell that its caller has given up.
  std::set<std::pair<int, const Cancelled*>> requests{};
  std::optional<Outcome> outcome{};
  std::optional<Error> error{};
};

namespace {

/// How long a shrink waits for a peer that may have taken it for a growth.
constexpr std::chrono::seconds kDoubtfulTimeout{2};

/// Shows kernels which ranks wait in reset(). An operation that waits for one of them then fails.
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

Outcome WorkerRequest::run() {
  const v1::ChangeOptions::Participant& participant = change_.options.participant();
  if (!buffer_.has_started() || group_->membership.group_id() != participant.group_id() ||
      rank_ < 0 || rank_ >= group_->world_size() || !includes(group_->attached(), rank_))
    fail(ErrorCode::kUnavailable, "this rank is not attached to the daemon");
  if (change_.options.dry_run()) return carry_out(change_, request_.cancelled);
  if (!change_.is_collective()) return grow();

  // A rank that is released from one request may bring its next before the first is wound up.
  for (; group_->pending && group_->pending->underway; services_.wait(lock_))
    require_wanted(request_.cancelled);
  if (group_->has_ended()) fail(ErrorCode::kAborted, "it was destroyed while in use");
  require_wanted(request_.cancelled);
  drop_given_up(*group_, rank_);
  // The last daemon made the change, and did not live to say so.
  if (participant.has_joint_changes() &&
      participant.joint_changes() < group_->membership.joint_changes())
    return {buffer_.describe(), {}};
  if (!buffer_.is_changing() && !change_.readmit_within &&
      !plan_change(buffer_, change_, services_.platform.granularity()).needed)
    return carry_out(change_, request_.cancelled);

  if (const auto other = group_->pending; other && other->change.label() != change_.label()) {
    if (find_precedent(*group_, other->change, only(rank_)) != Precedent::kNone) {
      other->became_growth = true;
      dissolve(*group_, *other);
    } else if (find_precedent(*group_, change_, other->arrived) != Precedent::kNone) {
      return grow();
    }
  }
  return await_peers();
}

Outcome WorkerRequest::carry_out(const Change& change, const Cancelled& cancelled) {
  const ChangeRequest request{request_.caller, change, cancelled, request_.deadline};
  return Reconfiguration(services_, lock_, buffer_, request).run();
}

Outcome WorkerRequest::grow() {
  Change growth = change_;
  growth.sizes.set_grow_only(true);
  note_growth(*group_, growth);
  return carry_out(growth, request_.cancelled);
}

Outcome WorkerRequest::await_peers() {
  if (!group_->pending)
    group_->pending = std::make_shared<CollectiveRequest>(CollectiveRequest{change_});
  const std::shared_ptr<CollectiveRequest> pending = group_->pending;
  add_rank(*pending, *group_, change_);
  const std::pair own(rank_, &request_.cancelled);
  pending->requests.insert(own);
  const absl::Cleanup withdraw = [&] { pending->requests.erase(own); };

  const auto is_open = [&] {
    return !pending->outcome && !pending->error && !pending->became_growth;
  };
  while (is_open()) {
    drop_given_up(*group_);
    if (!pending->requests.contains(own))
      fail(ErrorCode::kAborted, "rank {} gave up", group_->first_rank() + rank_);
    try {
      if (!pending->underway) try_to_settle(*pending);
    } catch (const Error& error) {
      pending->error = error;
    }
    if (is_open()) services_.wait(lock_);
  }
  dissolve(*group_, *pending);
  services_.changed.notify_all();
  if (pending->error) throw Error(*pending->error);
  return pending->became_growth ? grow() : pending->outcome.value_or(Outcome());
}

void WorkerRequest::try_to_settle(CollectiveRequest& pending) {
  WorkerGroup& group = *group_;
  const Cancelled any_cancelled = [&] {
    return std::ranges::any_of(pending.requests, [](const auto& one) { return (*one.second)(); });
  };
  if (group.has_ended()) fail(ErrorCode::kAborted, "it was destroyed while in use");
  buffer_.follow_mask();
  Change change = change_;
  if (change.readmit_within) {
    change.add = group.may_return();
    if (Clock::now() >= pending.since + *change.readmit_within) change.add &= group.waiting();
    if (change.add == 0) {
      pending.outcome = {buffer_.describe(), {}};
      return;
    }
  }
  const ChangePlan plan = plan_change(buffer_, change, services_.platform.granularity());
  const RankSet silent = (group.attached() | group.absent()) & ~pending.arrived;
  const RankSet unreplaced = group.unreplaced(plan.incoming);
  pending.newcomers |= change_.add & group.waiting();
  if ((unreplaced & pending.newcomers) != 0 && silent == 0) {
    fail(ErrorCode::kAborted, "the worker that was to be {} went away",
         name_ranks(unreplaced & pending.newcomers));
  }
  // There is no point in waiting for a change that will be refused, or that an operator has made.
  const bool is_decided = (change_.kind != Change::kReset && group.vacant() != 0) ||
                          (!plan.needed && !buffer_.is_changing());
  const Precedent precedent = find_precedent(group, change_, silent);
  const bool is_late = Clock::now() >= request_.deadline;
  if (precedent == Precedent::kCertain ||
      (precedent == Precedent::kPossible &&
       (is_late || Clock::now() >= pending.since + kDoubtfulTimeout))) {
    pending.became_growth = true;
  } else if (((silent | unreplaced) == 0 || is_decided) && !any_cancelled()) {
    pending.underway = true;
    show_pending(group);
    pending.outcome = carry_out(change, any_cancelled);
  } else if (is_late && silent != 0) {
    fail(ErrorCode::kTimeout, "{} did not ask to {} in time; every rank must", group.name(silent),
         change_.label());
  } else if (is_late && (unreplaced & group.enrolled()) != 0) {
    fail(ErrorCode::kTimeout, "no worker joined in time in place of {}", group.name(unreplaced));
  } else if (is_late && unreplaced != 0) {
    fail(ErrorCode::kTimeout, "no worker joined in time as {}", name_ranks(unreplaced));
  }
  show_pending(group);
}

}  // namespace commd::daemon
