#include "daemon/group/session.h"

#include <spdlog/spdlog.h>

#include "kernels/base/fail.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/names.h"
#include "proto/convert.h"
#include "proto/ipc/presence.h"

namespace commd::daemon {

Session::Session(Key key, int world_size, RankSet founders, int node, const v1::Job& job)
    : replacements(world_size),
      key_(std::move(key)),
      node_(node),
      enrolled_(founders),
      members_(world_size),
      masked_(world_size),
      joins_(world_size) {
  *membership.mutable_job() = job;
}

Session::Session(Key key, v1::Membership membership, std::shared_ptr<const Page> page)
    : Session(std::move(key), membership.spec().world_size(),
              first_ranks(membership.spec().world_size()) & ~membership.layout().absent_ranks(),
              membership.node(), membership.job()) {
  running_ = true;
  start(std::move(membership), std::move(page));
  absent_ = enrolled_;
}

/// A replacement cannot be in the process group that its predecessor was in, so it goes by name.
bool Session::is_of_job(const v1::Job& job) const {
  const v1::Job& own = membership.job();
  const std::string& token = job.group_token();
  if (!token.empty()) return token == own.group_token() || token == expected_token;
  return job.name() == own.name() && (running_ || own.group_token().empty());
}

void Session::require_job(const v1::Job& job) const {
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

void Session::require_free(const Member& member) const {
  const int rank = member.rank();
  if (const auto& masked = masked_.at(rank)) {
    fail(ErrorCode::kConflict,
         "pid {} asked for rank {}, which pid {} has until it closes the buffer, though masked",
         member.join.pid(), rank, masked->join.pid());
  }
  const Member* holder = members_[rank] ? members_[rank].get() : replacements[rank].get();
  if (holder == nullptr) return;
  fail(ErrorCode::kConflict, "pid {} asked for rank {}, which pid {} already has",
       member.join.pid(), number_of(member.join), holder->join.pid());
}

void Session::seat(const std::shared_ptr<Member>& member) {
  members_.at(member->rank()) = member;
  joins_.at(member->rank()) = member->join;
  absent_ &= ~only(member->rank());
  if (has_started()) store_shared(page().status.ranks[member->rank()].pid, member->join.pid());
}

void Session::start(v1::Membership first_membership, std::shared_ptr<const Page> group_page) {
  membership = std::move(first_membership);
  page_ = std::move(group_page);
  progress_ = std::make_unique<Progress>(page(), world_size());
  store_shared(page().status.first_rank, first_rank());
  if (is_elastic() && !running_) {
    store_shared(page().status.roster_bits, Roster::of(1, membership.layout().absent_ranks()).bits);
    store_shared(page().status.masks_lost, membership.spec().moe().mask_lost() ? 1U : 0U);
  }
  for (const auto& member : members_) {
    if (member) seat(member);
  }
}

void Session::depart(int rank, bool cleanly) {
  members_.at(rank).reset();
  absent_ &= ~only(rank);
  if (cleanly) {
    std::atomic_ref(page().status.departed) |= only(rank);
    return;
  }
  spdlog::warn("{}: lost {}", key_.label(), name(only(rank)));
  page().status.lose(Reporter::kDaemon, only(rank), world_size(),
                     membership.spec().moe().mask_lost());
}

RankSet Session::follow_roster() {
  const RankSet gone = is_elastic() ? enrolled_ & page().status.roster().outsiders() : 0;
  if (gone == 0) return 0;
  v1::AttachResponse step;
  step.mutable_masked();
  for (int rank = 0; rank < world_size(); ++rank) {
    if (members_[rank]) members_[rank]->outbox.push(step);
    if (includes(gone, rank)) masked_[rank] = std::exchange(members_[rank], nullptr);
  }
  enrolled_ &= ~gone;
  absent_ &= ~gone;
  return gone;
}

void Session::forget(const Member& member) {
  const auto is_this = [&](const std::shared_ptr<Member>& other) { return other.get() == &member; };
  std::ranges::replace_if(replacements, is_this, nullptr);
  std::ranges::replace_if(masked_, is_this, nullptr);
  rivals.erase(&member);
}

void Session::look_for_absent() {
  if (absent_ == 0) return;
  const RankSet dead = find_dead(page_->fd.get(), page(), absent_);
  const RankSet closed = absent_ & load_shared(page().status.departed);
  for (int rank = 0; rank < world_size(); ++rank) {
    if (includes(dead | closed, rank)) depart(rank, !includes(dead, rank));
  }
}

void Session::abort(FaultKind kind) const {
  if (has_started()) page().status.report(Reporter::kDaemon, {kind});
}

void Session::clear_page(RankSet replaced) {
  SharedPage& shared = page();
  for (int rank = 0; rank < world_size(); ++rank) {
    shared.mailboxes[rank].clear();
    store_shared(shared.status.ranks[rank].rejections, 0U);
    store_shared(shared.status.ranks[rank].late, std::uint64_t{0});
    if (includes(replaced, rank)) store_shared(shared.mailboxes[rank].wake, 0U);
  }
  if (is_elastic()) {
    // Those that leave stay enrolled until follow_roster() lets them go.
    const RankSet outsiders = membership.layout().absent_ranks();
    enrolled_ |= replaced;
    store_shared(shared.status.roster_bits,
                 Roster::of(shared.status.roster().version() + 1, outsiders).bits);
  }
  write_note(shared.status, "");
  store_shared(shared.started, 0U);
  store_shared(shared.lingers, 0U);
  store_shared(shared.status.departed, RankSet{0});
  store_shared(shared.status.resetting, RankSet{0});
  store_shared(shared.status.abort, 0U);
  progress_->restart();
  fault_noted = false;
}

void Session::end(const Error& verdict) {
  ended_ = true;
  for (auto* group : {&members_, &replacements, &masked_}) {
    for (std::shared_ptr<Member>& member : *group) {
      if (!member) continue;
      if (member->session && !member->ready) member->refusal = verdict;
      member->token.reset();
      member.reset();
    }
  }
  rivals.clear();
  absent_ = 0;
}

v1::BufferState Session::state() const {
  if (!running_) return v1::BUFFER_STATE_JOINING;
  if (has_failed()) return v1::BUFFER_STATE_FAILED;
  if (absent_ != 0) return v1::BUFFER_STATE_RECOVERING;
  if (vacant() != 0) return v1::BUFFER_STATE_CLOSING;
  return membership.suspended() ? v1::BUFFER_STATE_SUSPENDED : v1::BUFFER_STATE_READY;
}

Progress& Session::progress() {
  progress_->look();
  return *progress_;
}

bool Session::has_news() {
  const RankSet late = progress().late(enrolled_);
  const bool masked = is_elastic() && (page().status.roster().outsiders() & enrolled_) != 0;
  return std::exchange(late_, late) != late || absent_ != 0 || masked ||
         (has_failed() && !fault_noted);
}

RankSet Session::attached() const {
  return attached_where([](const Member&) { return true; });
}

RankSet Session::waiting() const {
  RankSet ranks = 0;
  for (const auto& member : replacements) ranks |= member ? only(member->rank()) : 0;
  return ranks;
}

std::string Session::name(RankSet ranks) const {
  return name_ranks(ranks, first_rank(), has_started() ? &page().status : nullptr);
}

void Session::describe(v1::Buffer& buffer) {
  constexpr std::size_t kMaxPodLength = 253;
  buffer.set_state(state());
  buffer.set_launch(membership.launch());
  buffer.set_launch_reason(plain(membership.launch_reason()));
  buffer.set_generation(membership.generation());
  const RankSet late = has_started() ? progress().late(enrolled_) : 0;
  if (is_elastic()) buffer.set_members_version(page().status.roster().version());
  for (v1::Rank& rank : *buffer.mutable_ranks()) {
    const int index = rank.rank();
    const Join& join = replacements.at(index) ? replacements[index]->join : joins_[index];
    rank.set_rank(first_rank() + index);
    rank.set_member(includes(enrolled_, index));
    rank.set_masked(masked_[index] != nullptr);
    rank.set_attached(members_[index] != nullptr);
    rank.set_awaiting_reset(replacements[index] != nullptr);
    rank.set_pid(join.pid());
    rank.set_pod(plain(join.pod().substr(0, kMaxPodLength)));
    if (rank.device_uuid().empty()) rank.set_device_uuid(join.device().uuid());
    if (!has_started() || !rank.member()) continue;
    if (membership.spec().has_moe()) describe_loads(rank);
    if (join.pid() == 0) rank.set_pid(load_shared(page().status.ranks[index].pid));
    rank.set_operation(progress_->rank(index).operation);
    rank.set_input_bytes(progress_->rank(index).input_bytes);
    rank.set_late(includes(late, index));
  }
  if (!has_started()) return;
  if (is_relayed(membership.spec())) {
    buffer.mutable_relay()->set_reason(plain(membership.relay_reason()));
    buffer.mutable_relay()->set_node(node_);
  }
  if (const auto fault = read_fault(page().status, key_.name)) buffer.set_fault(fault->what());
}

void Session::describe_loads(v1::Rank& rank) const {
  const int called = std::min(load_shared(page().called_experts), kMaxExperts);
  const ExpertRanges ranges(called > 0 ? called : membership.spec().moe().num_experts(),
                            count_ranks(membership.spec()));
  rank.set_first_expert(ranges.first(rank.rank()));
  const std::uint64_t* words =
      page().loads.words + ExpertLoads::start(rank.rank() - first_rank(), rank.first_expert());
  rank.set_dropped_choices(load_shared(words[0]));
  for (int local = 0; local < ranges.count(rank.rank()); ++local)
    rank.add_expert_tokens(load_shared(words[1 + local]));
}

}  // namespace commd::daemon
