#pragma once

#include <condition_variable>
#include <mutex>

#include "daemon/buffer/change.h"

namespace commd::daemon {

/// The coordinator of one change to a running group; attach.proto has the messages. Its waits
/// release the registry's lock.
class TwoPhaseCommit {
 public:
  /// The change is to `next`, in which the `incoming` ranks have new workers.
  TwoPhaseCommit(std::shared_ptr<WorkerGroup> group, v1::Membership next, RankSet incoming,
                 Tokens& tokens, std::unique_lock<std::mutex>& lock,
                 std::condition_variable& changed);
  /// Aborts the change unless it was committed, and tells the workers either way.
  ~TwoPhaseCommit();
  TwoPhaseCommit(const TwoPhaseCommit&) = delete;
  TwoPhaseCommit& operator=(const TwoPhaseCommit&) = delete;

  /// Has the new workers map the buffer, while the members still run. Throws if one cannot, or not
  /// by `deadline`. If it `must_yield` before then, it returns the slow ones as a blocker.
  Blockers bring_in_newcomers(const std::shared_ptr<const Storage>& storage,
                              Clock::time_point deadline, const std::function<bool()>& must_yield);
  /// Asks the ranks that stay to get ready. Throws if one cannot.
  Blockers prepare(const std::shared_ptr<const Storage>& storage, const ChangePlan& plan,
                   const Change& change);
  /// Once all are prepared, has them hold whatever the change would affect.
  Blockers hold();
  /// Writes the decision, attaches the new workers and tells all. False if a worker has aborted.
  bool commit();
  /// Waits until the workers have made a change that was committed.
  void finish();

 private:
  template <class Done>
  RankSet await(const std::vector<std::shared_ptr<Worker>>& workers,
                std::chrono::milliseconds timeout, Done done);
  template <class Answer>
  Blockers collect(std::optional<Answer> Worker::* answer);
  [[nodiscard]] Blockers compare_operations() const;
  void announce();

  std::shared_ptr<WorkerGroup> group_;
  Tokens& tokens_;
  std::unique_lock<std::mutex>& lock_;
  std::condition_variable& changed_;
  v1::Membership next_;
  RankSet incoming_;
  std::vector<std::shared_ptr<Worker>> asked_;
  std::vector<std::shared_ptr<Worker>> newcomers_;
  bool committed_ = false;
  bool announced_ = false;
};

/// Offers `worker` its part of a group's memory.
v1::AttachResponse::Grant& offer_grant(Worker& worker, Tokens& tokens,
                                       const v1::Membership& membership,
                                       const std::shared_ptr<const Storage>& storage,
                                       const std::string& warning);

/// Throws the worker's problem, if it has one. `step` says what it tried.
void throw_any_problem(const Worker& worker, const v1::Problem& problem, std::string_view step);

}  // namespace commd::daemon
