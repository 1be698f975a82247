#include "daemon/buffer/two_phase_commit.h"

#include <algorithm>

#include "daemon/buffer/growth_log.h"
#include "kernels/base/fail.h"
#include "kernels/core/names.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::milliseconds kAnswerTimeout = 5s;
// A new worker may have to open a CUDA context and load its kernels.
constexpr std::chrono::milliseconds kNewcomerTimeout = 60s;
// It fetches its descriptors before that.
constexpr std::chrono::milliseconds kFetchTimeout = 3s;

/// When one rank grows the buffer, its peers may be waiting for its next operation, in a way that
/// keeps them from starting any GPU work. So it does theirs.
RankSet slots_to_ready(const WorkerGroup& group, const Change& change, bool drains, int rank) {
  const int asker = change.options.participant().rank();
  const bool one_rank_asks = change.options.has_participant() && !change.is_collective() &&
                             !drains && asker >= 0 && asker < group.world_size() &&
                             includes(group.attached(), asker);
  if (!one_rank_asks) return only(rank);
  return rank == asker ? first_ranks(group.world_size()) : 0;
}

}  // namespace

v1::AttachResponse::Grant& offer_grant(Worker& worker, Tokens& tokens,
                                       const v1::Membership& membership,
                                       const std::shared_ptr<const Storage>& storage,
                                       const std::string& warning) {
  const ChunkOwners owners = ChunkOwners::mapped_by(worker.rank(), membership);
  Claim claim{worker.caller.uid, storage->granted_fds(worker.rank(), owners), storage};
  worker.handed_back = claim.handed_back.get_future();
  worker.token = tokens.issue(std::move(claim));
  v1::AttachResponse::Grant& grant = *worker.offer.emplace().mutable_grant();
  *grant.mutable_membership() = membership;
  *grant.mutable_membership()->mutable_layout() = storage->layout();
  grant.set_token(*worker.token);
  grant.set_warning(warning);
  return grant;
}

void throw_any_problem(const Worker& worker, const v1::Problem& problem, std::string_view step) {
  if (problem.message().empty()) return;
  fail(error_code(problem.code()), "rank {} could not {}: {}", number_of(worker.join), step,
       quote(problem.message()));
}

TwoPhaseCommit::TwoPhaseCommit(std::shared_ptr<WorkerGroup> group, v1::Membership next,
                               RankSet incoming, Tokens& tokens, std::unique_lock<std::mutex>& lock,
                               std::condition_variable& changed)
    : group_(std::move(group)),
      tokens_(tokens),
      lock_(lock),
      changed_(changed),
      next_(std::move(next)),
      incoming_(incoming) {
  next_.set_revision(group_->page().change.open());
}

TwoPhaseCommit::~TwoPhaseCommit() {
  if (!committed_) group_->page().change.settle(next_.revision(), ChangeDecision::kAborted);
  announce();
}

/// Returns the ranks that were not done in time. Throws if one goes, or the buffer does.
template <class Done>
RankSet TwoPhaseCommit::await(const std::vector<std::shared_ptr<Worker>>& workers,
                              std::chrono::milliseconds timeout, Done done) {
  const auto deadline = Clock::now() + timeout;
  while (true) {
    if (group_->has_ended()) fail(ErrorCode::kAborted, "it ended during the change");
    RankSet missing = 0;
    for (const auto& worker : workers) {
      if (worker->gone)
        fail(ErrorCode::kAborted, "rank {} went away during the change", number_of(worker->join));
      if (!done(*worker)) missing |= only(worker->rank());
    }
    if (missing == 0 || Clock::now() >= deadline) return missing;
    changed_.wait_until(lock_, deadline);
  }
}

/// Waits for every rank's answer, and objects if one is silent or busy.
template <class Answer>
Blockers TwoPhaseCommit::collect(std::optional<Answer> Worker::* answer) {
  const RankSet silent = await(asked_, kAnswerTimeout,
                               [&](const Worker& worker) { return (worker.*answer).has_value(); });
  if (silent != 0) {
    return {{Blocker::kPassing, fmt::format("{} did not answer in {} s, and may be stopped",
                                            group_->name(silent), kAnswerTimeout / 1s)}};
  }
  for (const auto& worker : asked_) {
    if (((*worker).*answer).value_or(Answer()).busy())
      return {{Blocker::kTraffic, group_->name(only(worker->rank())) + " is in mid-traffic"}};
  }
  return {};
}

Blockers TwoPhaseCommit::prepare(const std::shared_ptr<const Storage>& storage,
                                 const ChangePlan& plan, const Change& change) {
  const bool drains = plan.drains;
  const RankSet absent = plan.layout.absent_ranks();
  const RankSet renewed = change.kind == Change::kReset ? plan.incoming | absent : 0;
  const auto timeout = 3 * kAnswerTimeout;
  for (const auto& worker : group_->workers()) {
    if (!worker || includes(absent, worker->rank())) continue;
    v1::AttachResponse step;
    v1::AttachResponse::Prepare& prepare = *step.mutable_prepare();
    *prepare.mutable_next() = next_;
    prepare.set_drains(drains);
    prepare.set_in_step(change.is_collective());
    prepare.set_readies_slots_of(slots_to_ready(*group_, change, drains, worker->rank()));
    prepare.set_renewed_ranks(renewed);
    prepare.set_timeout_ms(timeout.count());
    std::vector<int> fds =
        storage->chunk_fds(next_.layout(), ChunkOwners::mapped_by(worker->rank(), next_, renewed));
    if (!fds.empty()) {
      worker->token = tokens_.issue({worker->caller.uid, std::move(fds), storage});
      prepare.set_token(*worker->token);
    }
    worker->prepared.reset();
    worker->held.reset();
    worker->ask(std::move(step));
    asked_.push_back(worker);
  }
  Blockers blockers = collect(&Worker::prepared);
  for (const auto& worker : asked_) {
    if (worker->prepared) throw_any_problem(*worker, worker->prepared->problem(), "prepare");
  }
  return blockers.empty() && drains ? compare_operations() : blockers;
}

Blockers TwoPhaseCommit::hold() {
  v1::AttachResponse step;
  step.mutable_hold();
  for (const auto& worker : asked_) worker->ask(step);
  return collect(&Worker::held);
}

Blockers TwoPhaseCommit::compare_operations() const {
  const auto answer_of = [](const auto& worker) {
    return worker->prepared.value_or(v1::AttachRequest::Prepared());
  };
  const auto name = [&](const auto& worker) { return group_->name(only(worker->rank())); };
  // The ranks of a failed buffer are not in step anyway.
  if (group_->has_failed()) return {};
  const std::uint64_t first = answer_of(asked_.front()).operation();
  for (const auto& worker : asked_) {
    const std::uint64_t operation = answer_of(worker).operation();
    if (operation == first) continue;
    return {{Blocker::kTraffic, fmt::format("{} is at operation #{}, and {} at #{}",
                                            name(asked_.front()), first, name(worker), operation)}};
  }
  return {};
}

Blockers TwoPhaseCommit::bring_in_newcomers(const std::shared_ptr<const Storage>& storage,
                                            Clock::time_point deadline,
                                            const std::function<bool()>& must_yield) {
  for (int rank = 0; rank < group_->world_size(); ++rank) {
    const auto& worker = group_->replacements.at(rank);
    if (includes(incoming_, rank) &&
        (!worker || worker->join.device().uuid() != next_.device_uuids(rank)))
      fail(ErrorCode::kAborted, "the worker that was to be rank {} went away",
           group_->first_rank() + rank);
  }
  for (const auto& worker : group_->replacements) {
    if (!worker || !includes(incoming_, worker->rank())) continue;
    newcomers_.push_back(worker);
    worker->group = group_;
    offer_grant(*worker, tokens_, next_, storage, "");
  }
  changed_.notify_all();
  const Clock::time_point start = Clock::now();
  while (const RankSet slow = await(newcomers_, kCancelCheck, [](const Worker& worker) {
           return worker.mapped.has_value();
         })) {
    const std::string names = name_ranks(slow, group_->first_rank());
    if (must_yield()) return {{Blocker::kPassing, names + " has yet to map the memory"}};
    const bool is_silent = std::ranges::any_of(newcomers_, [](const auto& worker) {
      return worker->handed_back.wait_for(0s) != std::future_status::ready;
    });
    const std::chrono::duration<double> waited = Clock::now() - start;
    if (waited >= (is_silent ? kFetchTimeout : kNewcomerTimeout) || Clock::now() >= deadline) {
      fail(ErrorCode::kTimeout, "{} did not map the memory in {:.1f} s, and may be stopped", names,
           waited.count());
    }
  }
  for (const auto& worker : newcomers_) {
    throw_any_problem(*worker, worker->mapped.value_or(v1::AttachRequest::Mapped()).problem(),
                      "map it");
  }
  return {};
}

bool TwoPhaseCommit::commit() {
  std::uint64_t calls = 0;
  for (const auto& worker : asked_) {
    if (worker->held) calls = std::max(calls, worker->held->calls());
  }
  await(newcomers_, 0s, [](const Worker&) { return true; });
  ChangeDecision& decision = group_->page().change;
  store_sys(decision.first_call, calls + 1);
  committed_ = decision.settle(next_.revision(), ChangeDecision::kCommitted);
  if (!committed_) return false;

  const bool resets = next_.generation() != group_->membership.generation();
  if (resets || next_.joint_changes() != group_->membership.joint_changes())
    forget_growths(*group_);
  group_->membership = next_;
  for (const auto& worker : newcomers_) group_->attach(worker);
  if (resets) group_->clear_page(incoming_);
  // Now, since kernels that wait at a gate may hold SMs that the daemon needs next.
  announce();
  return true;
}

void TwoPhaseCommit::announce() {
  if (std::exchange(announced_, true)) return;
  v1::AttachResponse step;
  step.mutable_finish();
  for (const auto& worker : asked_) {
    worker->token.reset();
    worker->ask(step);
  }
  for (const auto& worker : newcomers_) {
    group_->forget(*worker);
    worker->token.reset();
    worker->ready = committed_;
    if (committed_) continue;
    worker->may_try_again = !worker->mapped || worker->mapped->problem().message().empty();
    worker->refusal =
        worker->key.with_context({ErrorCode::kAborted, "the reset that was to let it in failed"});
  }
  changed_.notify_all();
}

/// A worker that is slow now will still make the change, so nothing here is an error.
void TwoPhaseCommit::finish() {
  changed_.wait_for(lock_, kAnswerTimeout, [&] {
    return group_->has_ended() || std::ranges::all_of(asked_, [](const auto& worker) {
             return worker->gone || worker->unanswered == 0;
           });
  });
}

}  // namespace commd::daemon
