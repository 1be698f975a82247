// Changes that workers ask for. All but a growth wait until every rank has asked.
#include "daemon/buffer/growth_log.h"
#include "daemon/registry/registry.h"
#include "kernels/base/fail.h"
#include "kernels/core/names.h"

namespace commd::daemon {
namespace {

/// How long a shrink waits for a peer that may have taken it for a growth.
constexpr std::chrono::seconds kDoubtfulPatience{2};

/// An operation that waits for one of these ranks would wait for ever, and so fails.
void show_gathering(Session& session) {
  const Gathering* gathering = session.gathering.get();
  const bool waits =
      gathering != nullptr && !gathering->underway && gathering->change.is_joint_reset();
  store_shared(session.page().status.resetting, waits ? gathering->arrived : 0);
  session.expected_token = gathering != nullptr ? gathering->change.group_token : "";
}

void dissolve(Session& session, const Gathering& gathering) {
  if (session.gathering.get() == &gathering) session.gathering.reset();
  show_gathering(session);
}

/// Counts out the ranks whose callers have given up. A rank that asks again has, though the daemon
/// may not have heard of that yet.
void drop_given_up(Session& session, int asking_rank = -1) {
  const std::shared_ptr<Gathering> gathering = session.gathering;
  if (!gathering || gathering->underway) return;
  std::erase_if(gathering->requests, [&](const auto& request) {
    const bool has_given_up = request.first == asking_rank || (*request.second)();
    if (has_given_up) gathering->arrived &= ~only(request.first);
    return has_given_up;
  });
  gathering->arrived == 0 ? dissolve(session, *gathering) : show_gathering(session);
}

/// Counts a rank in, and fails all of them if it asks for something else.
void add_rank(Gathering& gathering, const Session& session, const Change& change) {
  const int rank = change.options.participant().rank();
  const Change& first = gathering.change;
  if (first.label() != change.label()) {
    gathering.error.emplace(
        ErrorCode::kMismatch,
        fmt::format("{} asked to {}, but rank {} to {}",
                    name_ranks(gathering.arrived, session.first_rank()), first.label(),
                    session.first_rank() + rank, change.label()));
  } else if (first.join_token != change.join_token || first.group_token != change.group_token) {
    gathering.error.emplace(ErrorCode::kMismatch, "its ranks gave different join tokens or groups");
  }
  gathering.arrived |= only(rank);
}

}  // namespace

Outcome Registry::take_request(Lock& lock, Entry& entry, const Request& request) {
  const Change& change = request.change;
  const v1::ChangeOptions::Participant& participant = change.options.participant();
  const int rank = participant.rank();
  const std::shared_ptr<Session> session = entry.session;
  if (!entry.has_group() || session->membership.group_id() != participant.group_id() || rank < 0 ||
      rank >= session->world_size() || !includes(session->attached(), rank)) {
    fail(ErrorCode::kUnavailable, "this rank is not attached to the daemon");
  }
  if (change.options.dry_run()) return carry_out(lock, entry, request);
  if (!change.is_collective()) return grow(lock, entry, request);

  // A rank that is released from one request may bring its next before the first is wound up.
  while (session->gathering && session->gathering->underway) {
    require_wanted(request.cancelled);
    changed_.wait_for(lock, kCancelCheck);
  }
  if (session->has_ended()) fail(ErrorCode::kAborted, "it was destroyed while in use");
  require_wanted(request.cancelled);
  drop_given_up(*session, rank);
  // The last daemon made the change, and did not live to say so.
  if (participant.has_joint_changes() &&
      participant.joint_changes() < session->membership.joint_changes())
    return {entry.describe(), {}};
  if (!entry.changing && !plan_change(entry, change, platform_.granularity()).needed)
    return carry_out(lock, entry, request);

  if (const auto other = session->gathering; other && other->change.label() != change.label()) {
    if (find_precedent(*session, other->change, only(rank)) != Precedent::kNone) {
      other->gave_way = true;
      dissolve(*session, *other);
    } else if (find_precedent(*session, change, other->arrived) != Precedent::kNone) {
      return grow(lock, entry, request);
    }
  }
  return gather(lock, entry, request);
}

Outcome Registry::grow(Lock& lock, Entry& entry, const Request& request) {
  Change growth = request.change;
  growth.sizes.set_grow_only(true);
  if (entry.has_group()) note_growth(*entry.session, growth);
  return carry_out(lock, entry, {request.caller, growth, request.cancelled, request.deadline});
}

Outcome Registry::gather(Lock& lock, Entry& entry, const Request& request) {
  const std::shared_ptr<Session> session = entry.session;
  const int rank = request.change.options.participant().rank();
  if (!session->gathering)
    session->gathering = std::make_shared<Gathering>(Gathering{request.change});
  const std::shared_ptr<Gathering> gathering = session->gathering;
  add_rank(*gathering, *session, request.change);
  const decltype(gathering->requests)::value_type own(rank, &request.cancelled);
  gathering->requests.insert(own);
  const std::shared_ptr<void> at_end(&lock, [&](void*) { gathering->requests.erase(own); });

  const auto is_open = [&] {
    return !gathering->outcome && !gathering->error && !gathering->gave_way;
  };
  while (is_open()) {
    drop_given_up(*session);
    if (!gathering->requests.contains(own))
      fail(ErrorCode::kAborted, "rank {} gave up", session->first_rank() + rank);
    if (!gathering->underway) advance(lock, entry, *session, request, *gathering);
    if (is_open()) changed_.wait_for(lock, kCancelCheck);
  }
  dissolve(*session, *gathering);
  changed_.notify_all();
  if (gathering->error) throw Error(*gathering->error);
  return gathering->gave_way ? grow(lock, entry, request) : gathering->outcome.value_or(Outcome());
}

/// Settles the gathering if it can be.
void Registry::advance(Lock& lock, Entry& entry, Session& session, const Request& request,
                       Gathering& gathering) {
  const Change& change = request.change;
  const Cancelled any_cancelled = [&] {
    return std::ranges::any_of(gathering.requests, [](const auto& one) { return (*one.second)(); });
  };
  try {
    if (session.has_ended()) fail(ErrorCode::kAborted, "it was destroyed while in use");
    follow_roster(entry);
    const ChangePlan plan = plan_change(entry, change, platform_.granularity());
    const RankSet silent = (session.attached() | session.absent()) & ~gathering.arrived;
    const RankSet unreplaced = session.unreplaced(plan.incoming);
    gathering.newcomers |= change.add & session.waiting();
    if ((unreplaced & gathering.newcomers) != 0 && silent == 0) {
      fail(ErrorCode::kAborted, "the worker that was to be {} went away",
           name_ranks(unreplaced & gathering.newcomers));
    }
    const bool hopeless = change.kind != Change::kReset && session.vacant() != 0;
    const Precedent precedent = find_precedent(session, change, silent);
    const bool is_late = Clock::now() >= request.deadline;
    if (precedent == Precedent::kCertain ||
        (precedent == Precedent::kPossible &&
         (is_late || Clock::now() >= gathering.since + kDoubtfulPatience))) {
      gathering.gave_way = true;
      // An operator may have done it meanwhile.
    } else if (((silent | unreplaced) == 0 || hopeless || (!plan.needed && !entry.changing)) &&
               !any_cancelled()) {
      gathering.underway = true;
      show_gathering(session);
      gathering.outcome =
          carry_out(lock, entry, {request.caller, change, any_cancelled, request.deadline});
    } else if (is_late && silent != 0) {
      fail(ErrorCode::kTimeout, "{} did not ask to {} in time; every rank must",
           session.name(silent), change.label());
    } else if (is_late && (unreplaced & session.enrolled()) != 0) {
      fail(ErrorCode::kTimeout, "no worker joined in time in place of {}",
           session.name(unreplaced));
    } else if (is_late && unreplaced != 0) {
      fail(ErrorCode::kTimeout, "no worker joined in time as {}", name_ranks(unreplaced));
    }
    show_gathering(session);
  } catch (const Error& error) {
    gathering.error = error;
  }
}

}  // namespace commd::daemon
