#include "daemon/group/worker_group.h"

#include <spdlog/spdlog.h>

#include "kernels/base/fail.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/names.h"
#include "proto/convert.h"
#include "proto/ipc/presence.h"

namespace commd::daemon {

WorkerGroup::WorkerGroup(Key key, int world_size, RankSet founders, int node, const v1::Job& job)
    : replacements(world_size),
      key_(std::move(key)),
      node_(node),
      enrolled_(founders),
      workers_(world_size),
      masked_(world_size),
      joins_(world_size) {
  *membership.mutable_job() = job;
}

WorkerGroup::WorkerGroup(Key key, v1::Membership membership, std::shared_ptr<const Page> page)
    : WorkerGroup(std::move(key), membership.spec().world_size(),
                  first_ranks(membership.spec().world_size()) & ~membership.layout().absent_ranks(),
                  membership.node(), membership.job()) {
  running_ = true;
  start(std::move(membership), std::move(page));
  absent_ = enrolled_;
}

/// A replacement cannot be in the process group that its predecessor was in, so it goes by name.
bool WorkerGroup::is_of_job(const v1::Job& job) const {
  const v1::Job& own = membership.job();
  const std::string& token = job.group_token();
  if (!token.empty()) return token == own.group_token() || token == expected_token;
  return job.name() == own.name() && (running_ || own.group_token().empty());
}

void WorkerGroup::require_job(const v1::Job& job) const {
  if (is_of_job(job)) return;
  const auto name = [](const v1::Job& some) {
    return some.name().empty() ? "a job with no name" : "the job " + quote(some.name());
  };
  const v1::Job& own = membership.job();
  fail(ErrorCode::kConflict, "{}; give each job its own buffer name or COMMD_NAMESPACE{}",
       job.name() == own.name() || !job.group_token().empty()
           ? "another process group has it"
           : fmt::format("{} has it, and this worker is of {}", name(own), name(job)),
       job.name() == own.name() || !job.group_token().empty()
           ? ""
           : ", or the workers of one job the same COMMD_JOB");
}

void WorkerGroup::require_free(const Worker& worker) const {
  const int rank = worker.rank();
  if (const auto& masked = masked_.at(rank)) {
    fail(ErrorCode::kConflict,
         "pid {} asked for rank {}, which pid {} has until it closes the buffer, though masked",
         worker.join.pid(), rank, masked->join.pid());
  }
  const Worker* holder = workers_[rank] ? workers_[rank].get() : replacements[rank].get();
  if (holder == nullptr) return;
  fail(ErrorCode::kConflict, "pid {} asked for rank {}, which pid {} already has",
       worker.join.pid(), number_of(worker.join), holder->join.pid());
}

void WorkerGroup::attach(const std::shared_ptr<Worker>& worker) {
  workers_.at(worker->rank()) = worker;
  joins_.at(worker->rank()) = worker->join;
  absent_ &= ~only(worker->rank());
  if (has_started()) store_sys(page().status.ranks[worker->rank()].pid, worker->join.pid());
}

void WorkerGroup::start(v1::Membership first_membership, std::shared_ptr<const Page> group_page) {
  membership = std::move(first_membership);
  page_ = std::move(group_page);
  progress_ = std::make_unique<Progress>(page(), world_size());
  timings_ = std::make_unique<Timings>(page(), world_size());
  store_sys(page().status.first_rank, first_rank());
  if (is_elastic() && !running_) {
    store_sys(page().status.mask_bits, RankMask::of(1, membership.layout().absent_ranks()).bits);
    store_sys(page().status.masks_lost, membership.spec().moe().mask_lost() ? 1U : 0U);
  }
  for (const auto& worker : workers_) {
    if (worker) attach(worker);
  }
}

void WorkerGroup::depart(int rank, bool cleanly) {
  workers_.at(rank).reset();
  absent_ &= ~only(rank);
  if (cleanly) {
    std::atomic_ref(page().status.departed) |= only(rank);
    return;
  }
  spdlog::warn("{}: lost {}", key_.label(), name(only(rank)));
  page().status.lose(Reporter::kDaemon, only(rank), world_size(),
                     membership.spec().moe().mask_lost());
}

RankSet WorkerGroup::follow_mask() {
  const RankSet gone = is_elastic() ? enrolled_ & page().status.rank_mask().masked_ranks() : 0;
  if (gone == 0) return 0;
  v1::AttachResponse step;
  step.mutable_masked();
  for (int rank = 0; rank < world_size(); ++rank) {
    if (workers_[rank]) workers_[rank]->outbox.push(step);
    if (includes(gone, rank)) masked_[rank] = std::exchange(workers_[rank], nullptr);
  }
  enrolled_ &= ~gone;
  absent_ &= ~gone;
  return gone;
}

void WorkerGroup::forget(const Worker& worker) {
  const auto is_this = [&](const std::shared_ptr<Worker>& other) { return other.get() == &worker; };
  std::ranges::replace_if(replacements, is_this, nullptr);
  std::ranges::replace_if(masked_, is_this, nullptr);
  rivals.erase(&worker);
}

void WorkerGroup::expect_back(const Worker& worker) {
  constexpr std::chrono::seconds kTimeToRejoin{2};
  const int rank = worker.rank();
  // It reads its mask from the page, and so may leave before follow_mask() has seen that.
  const auto is_this = [&](const std::shared_ptr<Worker>& other) { return other.get() == &worker; };
  if (std::ranges::any_of(masked_, is_this) ||
      (is_running() && std::ranges::any_of(workers_, is_this) && page().status.has_masked(rank)))
    expected_until_.at(rank) = Clock::now() + kTimeToRejoin;
}

void WorkerGroup::look_for_absent() {
  if (absent_ == 0) return;
  const RankSet dead = find_dead(page_->fd.get(), page(), absent_);
  const RankSet closed = absent_ & load_sys(page().status.departed);
  for (int rank = 0; rank < world_size(); ++rank) {
    if (includes(dead | closed, rank)) depart(rank, !includes(dead, rank));
  }
}

void WorkerGroup::abort(FaultKind kind) const {
  if (has_started()) page().status.report(Reporter::kDaemon, {kind});
}

void WorkerGroup::clear_page(RankSet replaced) {
  SharedPage& shared = page();
  for (int rank = 0; rank < world_size(); ++rank) {
    shared.mailboxes[rank].clear();
    store_sys(shared.status.ranks[rank].rejections, 0U);
    store_sys(shared.status.ranks[rank].late, std::uint64_t{0});
    if (includes(replaced, rank)) store_sys(shared.mailboxes[rank].wake, 0U);
  }
  if (is_elastic()) {
    // Those that leave stay enrolled until follow_mask() lets them go.
    const RankSet masked_ranks = membership.layout().absent_ranks();
    enrolled_ |= replaced;
    store_sys(shared.status.mask_bits,
              RankMask::of(shared.status.rank_mask().version() + 1, masked_ranks).bits);
  }
  write_note(shared.status, "");
  store_sys(shared.started, 0U);
  store_sys(shared.lingers, 0U);
  store_sys(shared.status.departed, RankSet{0});
  store_sys(shared.status.resetting, RankSet{0});
  store_sys(shared.status.abort, 0U);
  progress_->restart();
  timings_->restart(replaced);
  fault_noted = false;
}

void WorkerGroup::end(const Error& error) {
  ended_ = true;
  for (auto* group : {&workers_, &replacements, &masked_}) {
    for (std::shared_ptr<Worker>& worker : *group) {
      if (!worker) continue;
      if (worker->group && !worker->ready) worker->refusal = error;
      worker->token.reset();
      worker.reset();
    }
  }
  rivals.clear();
  absent_ = 0;
}

v1::BufferState WorkerGroup::state() const {
  if (!running_) return v1::BUFFER_STATE_JOINING;
  if (has_failed()) return v1::BUFFER_STATE_FAILED;
  if (absent_ != 0) return v1::BUFFER_STATE_RECOVERING;
  if (vacant() != 0) return v1::BUFFER_STATE_CLOSING;
  return membership.suspended() ? v1::BUFFER_STATE_SUSPENDED : v1::BUFFER_STATE_READY;
}

Progress& WorkerGroup::progress() {
  progress_->look();
  return *progress_;
}

Timings& WorkerGroup::timings() {
  timings_->look(enrolled_);
  return *timings_;
}

bool WorkerGroup::has_news() {
  timings_->look(enrolled_);
  const RankSet late = progress().late(enrolled_);
  const bool masked = is_elastic() && (page().status.rank_mask().masked_ranks() & enrolled_) != 0;
  return std::exchange(late_, late) != late || absent_ != 0 || masked ||
         (has_failed() && !fault_noted);
}

RankSet WorkerGroup::attached() const {
  return attached_where([](const Worker&) { return true; });
}

RankSet WorkerGroup::waiting() const {
  RankSet ranks = 0;
  for (const auto& worker : replacements) ranks |= worker ? only(worker->rank()) : 0;
  return ranks;
}

RankSet WorkerGroup::may_return() const {
  RankSet ranks = 0;
  for (int rank = 0; rank < world_size(); ++rank) {
    const bool waits = replacements[rank] && replacements[rank]->join.has_restoring();
    if (masked_[rank] || waits || Clock::now() < expected_until_.at(rank)) ranks |= only(rank);
  }
  return ranks & ~enrolled_;
}

std::string WorkerGroup::name(RankSet ranks) const {
  return name_ranks(ranks, first_rank(), has_started() ? &page().status : nullptr);
}

void WorkerGroup::describe(v1::Buffer& buffer) {
  constexpr std::size_t kMaxPodLength = 253;
  constexpr std::size_t kMaxVersionLength = 64;
  buffer.set_state(state());
  buffer.set_launch(membership.launch());
  buffer.set_launch_reason(plain(membership.launch_reason()));
  buffer.set_generation(membership.generation());
  const RankSet late = has_started() ? progress().late(enrolled_) : 0;
  if (has_started()) timings_->look(enrolled_);
  if (is_elastic()) buffer.set_members_version(page().status.rank_mask().version());
  for (v1::Rank& rank : *buffer.mutable_ranks()) {
    const int index = rank.rank();
    const Join& join = replacements.at(index) ? replacements[index]->join : joins_[index];
    rank.set_rank(first_rank() + index);
    rank.set_member(includes(enrolled_, index));
    rank.set_masked(masked_[index] != nullptr);
    rank.set_attached(workers_[index] != nullptr);
    rank.set_awaiting_reset(replacements[index] != nullptr);
    rank.set_pid(join.pid());
    rank.set_pod(plain(join.pod().substr(0, kMaxPodLength)));
    rank.set_version(plain(join.version().substr(0, kMaxVersionLength)));
    if (rank.device_uuid().empty()) rank.set_device_uuid(join.device().uuid());
    if (!has_started() || !rank.member()) continue;
    if (membership.spec().has_moe()) describe_loads(rank);
    if (join.pid() == 0) rank.set_pid(load_sys(page().status.ranks[index].pid));
    rank.set_operation(progress_->rank(index).operation);
    rank.set_input_bytes(progress_->rank(index).input_bytes);
    rank.set_delay_ns(timings_->delay_ns(index));
    rank.set_late(includes(late, index));
  }
  if (!has_started()) return;
  if (is_relayed(membership.spec())) {
    buffer.mutable_relay()->set_reason(plain(membership.relay_reason()));
    buffer.mutable_relay()->set_node(node_);
  }
  if (const auto fault = read_fault(page().status, key_.name)) buffer.set_fault(fault->what());
}

void WorkerGroup::describe_loads(v1::Rank& rank) const {
  const int called = std::min(load_sys(page().called_experts), kMaxExperts);
  const ExpertRanges ranges(called > 0 ? called : membership.spec().moe().num_experts(),
                            count_ranks(membership.spec()));
  rank.set_first_expert(ranges.first(rank.rank()));
  const std::uint64_t* words =
      page().loads.words + ExpertLoads::start(rank.rank() - first_rank(), rank.first_expert());
  rank.set_dropped_choices(load_sys(words[0]));
  for (int local = 0; local < ranges.count(rank.rank()); ++local)
    rank.add_expert_tokens(load_sys(words[1 + local]));
}

}  // namespace commd::daemon
