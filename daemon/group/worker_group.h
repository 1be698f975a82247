#pragma once

#include <memory>
#include <set>
#include <vector>

#include "daemon/group/progress.h"
#include "daemon/group/timings.h"
#include "daemon/group/worker.h"

namespace commd::daemon {

struct CollectiveRequest;

/// One group of workers on a buffer, from the first one's Join until the last one has gone. The
/// group may outlive daemons, and its ranks may be replaced. The registry's mutex guards it.
class WorkerGroup {
 public:
  /// A group of `founders` that is forming.
  WorkerGroup(Key key, int world_size, RankSet founders, int node, const v1::Job& job);
  /// A group that an earlier daemon knew, none of whose ranks is back yet.
  WorkerGroup(Key key, v1::Membership membership, std::shared_ptr<const Page> page);

  [[nodiscard]] bool is_of_job(const v1::Job& job) const;
  /// Throws kConflict unless it is.
  void require_job(const v1::Job& job) const;
  /// Throws if the rank is taken.
  void require_free(const Worker& worker) const;
  void attach(const std::shared_ptr<Worker>& worker);
  /// Once all have joined.
  void start(v1::Membership membership, std::shared_ptr<const Page> page);
  /// A rank of a running group goes. Unless it does so `cleanly`, it is masked or the buffer fails.
  void depart(int rank, bool cleanly);
  /// Looks for ranks that have closed or died without coming back to this daemon.
  void look_for_absent();
  /// Lets go of the ranks that have been masked in the page, and returns them.
  RankSet follow_mask();
  /// For a worker that was waiting to be let in, or had been masked.
  void forget(const Worker& worker);
  /// For a worker that leaves cleanly. If it was masked, it may be about to join again.
  void expect_back(const Worker& worker);
  /// Fails running and future operations.
  void abort(FaultKind kind) const;
  /// Readies the page for a new generation, in which `replaced` have new workers. Its members are
  /// those that have memory.
  void clear_page(RankSet replaced);
  /// Workers that are not ready get the error.
  void end(const Error& error);

  [[nodiscard]] int world_size() const { return static_cast<int>(workers_.size()); }
  [[nodiscard]] int node() const { return node_; }
  /// What users call this node's rank 0.
  [[nodiscard]] int first_rank() const { return node_ * world_size(); }
  [[nodiscard]] bool has_started() const { return page_ != nullptr; }
  [[nodiscard]] bool has_ended() const { return ended_; }
  /// Whether operations can have begun.
  [[nodiscard]] bool is_running() const { return running_; }
  void mark_running() { running_ = true; }
  [[nodiscard]] bool has_failed() const { return has_started() && page().status.aborted(); }
  [[nodiscard]] v1::BufferState state() const;

  [[nodiscard]] const std::shared_ptr<const Page>& page_owner() const { return page_; }
  [[nodiscard]] SharedPage& page() const { return page_->shared(); }
  /// Needs has_started(). Looks at the gates first.
  Progress& progress();
  /// Likewise.
  Timings& timings();
  /// Likewise. Whether something that no lease tells of may have changed since it was last asked.
  bool has_news();
  /// Of each rank's latest worker.
  [[nodiscard]] const std::vector<Join>& joins() const { return joins_; }
  /// Null for a rank that is not attached.
  [[nodiscard]] const std::vector<std::shared_ptr<Worker>>& workers() const { return workers_; }

  template <class Test>
  [[nodiscard]] RankSet attached_where(Test test) const {
    RankSet ranks = 0;
    for (const auto& worker : workers_) ranks |= worker && test(*worker) ? only(worker->rank()) : 0;
    return ranks;
  }
  [[nodiscard]] RankSet attached() const;
  /// Ranks that are not back after a restart, though they may be alive.
  [[nodiscard]] RankSet absent() const { return absent_; }
  /// The ranks that operations include. Only an elastic buffer has others.
  [[nodiscard]] RankSet enrolled() const { return enrolled_; }
  /// Those of `ranks` that need a worker.
  [[nodiscard]] RankSet vacant(RankSet ranks) const { return ranks & ~attached() & ~absent_; }
  [[nodiscard]] RankSet vacant() const { return vacant(enrolled_); }
  /// Those for which a worker waits to be let in.
  [[nodiscard]] RankSet waiting() const;
  /// Masked ranks whose workers are alive, and so may come back.
  [[nodiscard]] RankSet may_return() const;
  [[nodiscard]] RankSet unreplaced(RankSet ranks) const { return vacant(ranks) & ~waiting(); }
  [[nodiscard]] bool is_elastic() const { return membership.spec().moe().elastic(); }
  /// Null unless the rank's worker has been masked and is still there.
  [[nodiscard]] const std::shared_ptr<Worker>& masked(int rank) const { return masked_.at(rank); }
  /// "ranks 1 (pid 12), 3 (pid 14)"
  [[nodiscard]] std::string name(RankSet ranks) const;

  /// Adds what the group knows to a description of its buffer.
  void describe(v1::Buffer& buffer);

  /// As the workers have it.
  v1::Membership membership;
  /// For each rank, a worker that waits for a reset to take it.
  std::vector<std::shared_ptr<Worker>> replacements;
  /// Workers that seem to be of its job, and wait for a rank that has a worker.
  std::set<const Worker*> rivals;
  std::shared_ptr<CollectiveRequest> pending;
  /// The group token of the replacements that the collective request expects.
  std::string expected_token;
  /// Whether this generation's fault has been logged and counted.
  bool fault_noted = false;

 private:
  void describe_loads(v1::Rank& rank) const;

  Key key_;
  int node_;
  RankSet enrolled_;
  std::vector<std::shared_ptr<Worker>> workers_;
  std::vector<std::shared_ptr<Worker>> masked_;
  std::array<Clock::time_point, kMaxRanks> expected_until_{};
  std::vector<Join> joins_;
  RankSet absent_ = 0;
  RankSet late_ = 0;
  bool running_ = false;
  bool ended_ = false;
  std::shared_ptr<const Page> page_;
  std::unique_ptr<Progress> progress_;
  std::unique_ptr<Timings> timings_;
};

}  // namespace commd::daemon
