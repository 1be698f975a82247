#include "daemon/buffer/negotiation.h"

#include <algorithm>

#include "daemon/buffer/growth_log.h"
#include "kernels/base/fail.h"
#include "kernels/core/names.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::milliseconds kAnswerPatience = 5s;
// A new worker may have to open a CUDA context and load its kernels.
constexpr std::chrono::milliseconds kNewcomerPatience = 60s;
// It fetches its descriptors before that.
constexpr std::chrono::milliseconds kFetchPatience = 3s;

/// When one rank grows the buffer, its peers may be waiting for its next operation, in a way that
/// keeps them from starting any GPU work. So it does theirs.
RankSet slots_to_ready(const Session& session, const Change& change, bool drains, int rank) {
  const int asker = change.options.participant().rank();
  const bool one_rank_asks = change.options.has_participant() && !change.is_collective() &&
                             !drains && asker >= 0 && asker < session.world_size() &&
                             includes(session.attached(), asker);
  if (!one_rank_asks) return only(rank);
  return rank == asker ? first_ranks(session.world_size()) : 0;
}

}  // namespace

void offer_grant(Member& member, Tokens& tokens, const v1::Membership& membership,
                 const std::shared_ptr<const Storage>& storage, const std::string& warning) {
  const ChunkOwners owners = ChunkOwners::mapped_by(member.rank(), membership);
  Claim claim{member.caller.uid, storage->granted_fds(member.rank(), owners), storage};
  member.handed_back = claim.handed_back.get_future();
  member.token = tokens.issue(std::move(claim));
  v1::AttachResponse::Grant& grant = *member.offer.emplace().mutable_grant();
  *grant.mutable_membership() = membership;
  *grant.mutable_membership()->mutable_layout() = storage->layout();
  grant.set_token(*member.token);
  grant.set_warning(warning);
}

void throw_any_problem(const Member& member, const v1::Problem& problem, std::string_view step) {
  if (problem.message().empty()) return;
  fail(error_code(problem.code()), "rank {} could not {}: {}", number_of(member.join), step,
       quote(problem.message()));
}

Negotiation::Negotiation(std::shared_ptr<Session> session, v1::Membership next, RankSet incoming,
                         Tokens& tokens, std::unique_lock<std::mutex>& lock,
                         std::condition_variable& changed)
    : session_(std::move(session)),
      tokens_(tokens),
      lock_(lock),
      changed_(changed),
      next_(std::move(next)),
      incoming_(incoming) {
  next_.set_revision(session_->page().change.open());
}

Negotiation::~Negotiation() {
  if (!taken_) session_->page().change.settle(next_.revision(), ChangeVerdict::kCalledOff);
  announce();
}

/// Returns the ranks that were not done in time. Throws if one goes, or the buffer does.
template <class Done>
RankSet Negotiation::await(const std::vector<std::shared_ptr<Member>>& members,
                           std::chrono::milliseconds patience, Done done) {
  const auto deadline = Clock::now() + patience;
  while (true) {
    if (session_->has_ended()) fail(ErrorCode::kAborted, "it ended during the change");
    RankSet missing = 0;
    for (const auto& member : members) {
      if (member->gone)
        fail(ErrorCode::kAborted, "rank {} went away during the change", number_of(member->join));
      if (!done(*member)) missing |= only(member->rank());
    }
    if (missing == 0 || Clock::now() >= deadline) return missing;
    changed_.wait_until(lock_, deadline);
  }
}

/// Waits for every rank's answer, and objects if one is silent or busy.
template <class Answer>
Objections Negotiation::collect(std::optional<Answer> Member::* answer) {
  const RankSet silent = await(asked_, kAnswerPatience,
                               [&](const Member& member) { return (member.*answer).has_value(); });
  if (silent != 0) {
    return {{Objection::kPassing, fmt::format("{} did not answer in {} s, and may be stopped",
                                              session_->name(silent), kAnswerPatience / 1s)}};
  }
  for (const auto& member : asked_) {
    if (((*member).*answer).value_or(Answer()).busy())
      return {{Objection::kTraffic, session_->name(only(member->rank())) + " is in mid-traffic"}};
  }
  return {};
}

Objections Negotiation::prepare(const std::shared_ptr<const Storage>& storage,
                                const ChangePlan& plan, const Change& change) {
  const bool drains = plan.drains;
  const RankSet absent = plan.layout.absent_ranks();
  const RankSet renewed = change.kind == Change::kReset ? plan.incoming | absent : 0;
  const auto patience = 3 * kAnswerPatience;
  for (const auto& member : session_->members()) {
    if (!member || includes(absent, member->rank())) continue;
    v1::AttachResponse step;
    v1::AttachResponse::Prepare& prepare = *step.mutable_prepare();
    *prepare.mutable_next() = next_;
    prepare.set_drains(drains);
    prepare.set_in_step(change.is_collective());
    prepare.set_readies_slots_of(slots_to_ready(*session_, change, drains, member->rank()));
    prepare.set_renewed_ranks(renewed);
    prepare.set_patience_ms(patience.count());
    std::vector<int> fds =
        storage->chunk_fds(next_.layout(), ChunkOwners::mapped_by(member->rank(), next_, renewed));
    if (!fds.empty()) {
      member->token = tokens_.issue({member->caller.uid, std::move(fds), storage});
      prepare.set_token(*member->token);
    }
    member->prepared.reset();
    member->held.reset();
    member->ask(std::move(step));
    asked_.push_back(member);
  }
  Objections objections = collect(&Member::prepared);
  for (const auto& member : asked_) {
    if (member->prepared) throw_any_problem(*member, member->prepared->problem(), "prepare");
  }
  return objections.empty() && drains ? compare_operations() : objections;
}

Objections Negotiation::hold() {
  v1::AttachResponse step;
  step.mutable_hold();
  for (const auto& member : asked_) member->ask(step);
  return collect(&Member::held);
}

Objections Negotiation::compare_operations() const {
  const auto answer_of = [](const auto& member) {
    return member->prepared.value_or(v1::AttachRequest::Prepared());
  };
  const auto name = [&](const auto& member) { return session_->name(only(member->rank())); };
  // The ranks of a failed buffer are not in step anyway.
  if (session_->has_failed()) return {};
  const std::uint64_t first = answer_of(asked_.front()).operation();
  for (const auto& member : asked_) {
    const std::uint64_t operation = answer_of(member).operation();
    if (operation == first) continue;
    return {
        {Objection::kTraffic, fmt::format("{} is at operation #{}, and {} at #{}",
                                          name(asked_.front()), first, name(member), operation)}};
  }
  return {};
}

Objections Negotiation::bring_in_newcomers(const std::shared_ptr<const Storage>& storage,
                                           Clock::time_point deadline,
                                           const std::function<bool()>& must_yield) {
  for (int rank = 0; rank < session_->world_size(); ++rank) {
    const auto& member = session_->replacements.at(rank);
    if (includes(incoming_, rank) &&
        (!member || member->join.device().uuid() != next_.device_uuids(rank)))
      fail(ErrorCode::kAborted, "the worker that was to be rank {} went away",
           session_->first_rank() + rank);
  }
  for (const auto& member : session_->replacements) {
    if (!member || !includes(incoming_, member->rank())) continue;
    newcomers_.push_back(member);
    member->session = session_;
    offer_grant(*member, tokens_, next_, storage, "");
  }
  changed_.notify_all();
  const Clock::time_point start = Clock::now();
  const auto members = [&] {
    return std::pair(session_->attached(), session_->page().status.roster().bits);
  };
  const auto planned_for = members();
  while (const RankSet slow = await(newcomers_, kCancelCheck, [](const Member& member) {
           return member.mapped.has_value();
         })) {
    const std::string names = name_ranks(slow, session_->first_rank());
    if (must_yield()) return {{Objection::kPassing, names + " has yet to map the memory"}};
    const bool is_silent = std::ranges::any_of(newcomers_, [](const auto& member) {
      return member->handed_back.wait_for(0s) != std::future_status::ready;
    });
    const std::chrono::duration<double> waited = Clock::now() - start;
    if (waited >= (is_silent ? kFetchPatience : kNewcomerPatience) || Clock::now() >= deadline) {
      fail(ErrorCode::kTimeout, "{} did not map the memory in {:.1f} s, and may be stopped", names,
           waited.count());
    }
  }
  for (const auto& member : newcomers_) {
    throw_any_problem(*member, member->mapped.value_or(v1::AttachRequest::Mapped()).problem(),
                      "map it");
  }
  if (members() != planned_for) return {{Objection::kPassing, "it lost a member meanwhile"}};
  return {};
}

bool Negotiation::take() {
  std::uint64_t calls = 0;
  for (const auto& member : asked_) {
    if (member->held) calls = std::max(calls, member->held->calls());
  }
  await(newcomers_, 0s, [](const Member&) { return true; });
  ChangeVerdict& verdict = session_->page().change;
  store_shared(verdict.first_call, calls + 1);
  taken_ = verdict.settle(next_.revision(), ChangeVerdict::kTaken);
  if (!taken_) return false;

  const bool resets = next_.generation() != session_->membership.generation();
  if (resets || next_.joint_changes() != session_->membership.joint_changes())
    forget_growths(*session_);
  session_->membership = next_;
  for (const auto& member : newcomers_) session_->seat(member);
  if (resets) session_->clear_page(incoming_);
  // Now, since kernels that wait at a gate may hold SMs that the daemon needs next.
  announce();
  return true;
}

void Negotiation::announce() {
  if (std::exchange(announced_, true)) return;
  v1::AttachResponse step;
  step.mutable_finish();
  for (const auto& member : asked_) {
    member->token.reset();
    member->ask(step);
  }
  for (const auto& member : newcomers_) {
    session_->forget(*member);
    member->token.reset();
    member->ready = taken_;
    if (taken_) continue;
    member->may_try_again = !member->mapped || member->mapped->problem().message().empty();
    member->refusal =
        member->key.blame({ErrorCode::kAborted, "the reset that was to let it in failed"});
  }
  changed_.notify_all();
}

/// A worker that is slow now will still make the change, so nothing here is an error.
void Negotiation::finish() {
  changed_.wait_for(lock_, kAnswerPatience, [&] {
    return session_->has_ended() || std::ranges::all_of(asked_, [](const auto& member) {
             return member->gone || member->unanswered == 0;
           });
  });
}

}  // namespace commd::daemon
