#pragma once

#include <condition_variable>
#include <mutex>

#include "daemon/change.h"

namespace commd::daemon {

/// Takes a running group through the steps of one change; see attach.proto. Its waits release
/// the registry's lock.
class Negotiation {
 public:
  Negotiation(std::shared_ptr<Session> session, Tokens& tokens, std::unique_lock<std::mutex>& lock,
              std::condition_variable& changed)
      : session_(std::move(session)), tokens_(tokens), lock_(lock), changed_(changed) {}
  /// Calls the change off unless it was taken, and tells the workers either way.
  ~Negotiation();
  Negotiation(const Negotiation&) = delete;
  Negotiation& operator=(const Negotiation&) = delete;

  /// Asks the ranks that stay to get ready for `next`. Throws if one cannot.
  Objections prepare(v1::Membership next, const std::shared_ptr<const Storage>& storage,
                     const ChangePlan& plan, const Change& change);
  /// Once all are prepared, has them hold whatever the change would affect.
  Objections hold();
  /// Has the workers of the incoming ranks map the buffer. Throws if one cannot.
  void bring_in_replacements(const std::shared_ptr<const Storage>& storage);
  /// Gives the verdict, seats the replacements and tells the workers. False if a worker has called
  /// the change off.
  bool take();
  /// Waits until the workers have made a change that was taken.
  void finish();

 private:
  template <class Done>
  RankSet await(const std::vector<std::shared_ptr<Member>>& members,
                std::chrono::milliseconds patience, Done done);
  template <class Answer>
  Objections collect(std::optional<Answer> Member::* answer);
  [[nodiscard]] Objections compare_operations() const;
  void announce();

  std::shared_ptr<Session> session_;
  Tokens& tokens_;
  std::unique_lock<std::mutex>& lock_;
  std::condition_variable& changed_;
  v1::Membership next_;
  RankSet incoming_ = 0;
  std::vector<std::shared_ptr<Member>> asked_;
  std::vector<std::shared_ptr<Member>> newcomers_;
  bool taken_ = false;
  bool announced_ = false;
};

/// Offers `member` its part of a group's memory.
void offer_grant(Member& member, Tokens& tokens, const v1::Membership& membership,
                 const std::shared_ptr<const Storage>& storage, const std::string& warning);

/// Throws the worker's problem, if it has one. `step` says what it tried.
void throw_any_problem(const Member& member, const v1::Problem& problem, std::string_view step);

}  // namespace commd::daemon
