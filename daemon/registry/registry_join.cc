// How workers join and leave the registry's buffers. Joining is all or nothing.
#include <spdlog/spdlog.h>

#include "daemon/auth/random_id.h"
#include "daemon/buffer/two_phase_commit.h"
#include "daemon/registry/registry.h"
#include "kernels/base/fail.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/names.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

using namespace std::chrono_literals;

constexpr auto kRefusalLife = 30s;
constexpr auto kTimeoutAfterRefusal = 5s;
constexpr std::size_t kMaxRefusals = 1024;

RankSet as_set(int rank) { return rank >= 0 && rank < kMaxRanks ? only(rank) : 0; }

std::uint32_t common_layout_version(std::span<const Join> joins) {
  const Join& oldest = *std::ranges::min_element(joins, {}, &Join::newest_layout_version);
  const Join& newest = *std::ranges::max_element(joins, {}, &Join::oldest_layout_version);
  if (oldest.newest_layout_version() < newest.oldest_layout_version()) {
    fail(ErrorCode::kMismatch,
         "ranks {} and {} have no layout version in common; upgrade the client of rank {}",
         number_of(oldest), number_of(newest), number_of(oldest));
  }
  return std::min(oldest.newest_layout_version(), kNewestLayoutVersion);
}

v1::Membership first_membership(const Entry& entry, const LaunchChoice& choice) {
  v1::Membership membership;
  membership.set_group_id(random_id());
  membership.set_generation(1);
  *membership.mutable_job() = entry.group->membership.job();
  // A worker that loses the daemon now learns from the verdict whether the others have begun.
  membership.set_revision(entry.storage->page()->shared().change.open());
  std::vector<Join> joins;
  for (const auto& worker : entry.group->workers()) {
    if (worker) joins.push_back(worker->join);
  }
  membership.set_layout_version(common_layout_version(joins));
  *membership.mutable_spec() = entry.record.spec();
  membership.set_suspended(entry.record.suspended());
  *membership.mutable_layout() = entry.storage->layout();
  *membership.mutable_device_uuids() = entry.record.device_uuids();
  membership.set_launch(choice.launch);
  membership.set_launch_reason(choice.reason);
  membership.set_sm_count(choice.share.sm_count);
  membership.set_ranks_per_gpu(choice.share.ranks_per_gpu);
  membership.set_concurrent_with_daemon(choice.concurrent);
  return membership;
}

/// The spec with the launch mode that any of the ranks so far has asked for.
v1::BufferSpec with_asked_launch(v1::BufferSpec spec, const WorkerGroup& group) {
  for (const Join& join : group.joins()) {
    if (join.spec().launch() != v1::LAUNCH_UNSPECIFIED) spec.set_launch(join.spec().launch());
  }
  return spec;
}

}  // namespace

v1::AttachResponse Registry::join(const std::shared_ptr<Worker>& worker) {
  Lock lock(mutex_);
  const bool returning = worker->join.has_returning();
  require_wanted(worker->cancelled);
  try {
    if (!returning) drop_stale_refusals(*worker);
    validate(worker->join);
    static_cast<void>(platform_.find_device(worker->join.device().uuid()));
    require_device(config_, worker->caller.uid, worker->join.device().uuid());
    if (returning) {
      offer_handback(*worker);
    } else {
      await_place(lock, worker);
      if (!worker->group) admit(worker);
    }
  } catch (const Error& error) {
    // A returning worker tries again many times a second.
    if (returning && error.code() == ErrorCode::kUnavailable) throw worker->key.with_context(error);
    spdlog::warn("{}: refused rank {} to {}: {}", worker->key.label(), number_of(worker->join),
                 worker->caller.label(), error.what());
    if (!returning) refuse(*worker, error);
    throw worker->key.with_context(error);
  }
  await_others(lock, *worker, [&] { return worker->offer.has_value(); });
  return worker->offer.value_or(v1::AttachResponse());
}

Registry::Applicant Registry::applicant_of(const Worker& worker) {
  const v1::Job& job = worker.join.job();
  return {worker.caller.uid, worker.key,
          job.group_token().empty() ? job.name() : job.group_token()};
}

/// A rank that comes after its group was refused must not wait long for peers that have given up.
/// If one of those tries again, though, the refusal no longer says anything.
void Registry::drop_stale_refusals(const Worker& worker) {
  std::erase_if(refusals_, [&, own = applicant_of(worker), now = Clock::now()](const auto& item) {
    return item.second.time + kRefusalLife < now ||
           (item.first == own && (item.second.told & as_set(worker.rank())) != 0);
  });
}

/// A process that began after a refusal is of a job that has started again.
const Registry::Refusal* Registry::find_refusal(const Worker& worker) const {
  const auto found = refusals_.find(applicant_of(worker));
  if (found == refusals_.end()) return nullptr;
  const auto before_join =
      std::chrono::floor<std::chrono::milliseconds>(worker.since - found->second.time);
  return before_join.count() <= worker.join.age_ms() ? &found->second : nullptr;
}

/// One bad join fails the ranks that are waiting for the group to fill, but never a full group, nor
/// another user's or another job's.
void Registry::refuse(const Worker& worker, const Error& error) {
  relays_.withdraw_token(worker.join.join_token(), worker.caller.uid);
  const EntryPtr entry = find(worker.key);
  const bool comes_later =
      worker.join.first_ranks() != 0 && (as_set(worker.rank()) & founders(worker.join)) == 0;
  if (stopping_ || comes_later ||
      (entry && (entry->has_group() || !may_use(config_, worker.caller, entry->record))))
    return;
  const bool forming = entry && entry->group && entry->group->is_of_job(worker.join.job());
  const RankSet told = as_set(worker.rank()) | (forming ? entry->group->attached() : 0);
  if (forming) end_group(*entry, worker.key.with_context(error), "", false);
  if (refusals_.size() >= kMaxRefusals) return;
  refusals_.insert_or_assign(applicant_of(worker), Refusal{error, told, Clock::now()});
}

void Registry::admit(const std::shared_ptr<Worker>& worker) {
  const v1::BufferSpec& wanted = worker->join.spec();
  EntryPtr entry = find(worker->key);
  if (entry && entry->group) entry->group->require_job(worker->join.job());
  // A buffer in its grace time passes on its room, and nothing else.
  std::shared_ptr<Storage> room;
  if (entry && !entry->group && !entry->record.persistent()) {
    if (entry->record.owner_uid() == worker->caller.uid) room = entry->storage;
    remove(*std::exchange(entry, nullptr));
  }
  if (!entry) {
    entry = draft(worker->key, worker->caller.uid, wanted);
    entries_[worker->key] = entry;
    set_storage(*entry, room);
  }
  if (auto difference = find_difference(entry->record, wanted)) throw Error(*difference);
  if (!entry->group)
    entry->group =
        std::make_shared<WorkerGroup>(worker->key, wanted.world_size(), founders(worker->join),
                                      worker->join.node(), worker->join.job());
  WorkerGroup& group = *entry->group;
  v1::BufferSpec launch_only = entry->record.spec();
  launch_only.set_launch(wanted.launch());
  if (auto difference =
          find_difference(with_asked_launch(entry->record.spec(), group), launch_only)) {
    throw Error(*difference);
  }
  check_node(group, *worker);
  group.require_free(*worker);
  if (group.enrolled() != founders(worker->join)) {
    fail(ErrorCode::kMismatch, "it is starting with {}, but {} was asked for",
         name_ranks(group.enrolled()), name_ranks(founders(worker->join)));
  }
  group.attach(worker);
  worker->group = entry->group;
  if (group.vacant() == 0) start_group(*entry);
  publish(*entry);
}

void Registry::start_group(Entry& entry) {
  WorkerGroup& group = *entry.group;
  v1::Record& record = entry.record;
  const v1::BufferSpec asked = with_asked_launch(record.spec(), group);
  if (!record.persistent()) {
    // The memory of a grace time only kept the room.
    set_storage(entry, nullptr);
    *record.mutable_spec() = asked;
    record.clear_device_uuids();
    for (const Join& join : group.joins()) record.add_device_uuids(join.device().uuid());
  }
  for (const auto& worker : group.workers()) {
    if (worker) require_same_device(record, worker->join);
  }
  v1::Record placed = record;
  placed.set_absent_ranks(first_ranks(group.world_size()) & ~group.enrolled());
  const std::string relay_reason = choose_path(placed);
  *record.mutable_spec() = placed.spec();
  LaunchChoice choice = choose_for(placed, asked.launch(), group.joins());
  if (record.absent_ranks() != placed.absent_ranks()) set_storage(entry, nullptr);
  record.set_absent_ranks(placed.absent_ranks());
  // An MoE buffer's staging is large, and inline launch has no use for it.
  if (!record.persistent() && asked.has_moe() && choice.launch == v1::LAUNCH_INLINE)
    record.mutable_spec()->set_launch(v1::LAUNCH_INLINE);
  if (!entry.storage) allocate(entry);
  v1::Membership membership = first_membership(entry, choice);
  membership.set_node(group.node());
  membership.set_relay_reason(relay_reason);
  std::shared_ptr<const Lanes> lanes;
  if (is_relayed(record.spec())) {
    lanes = relays_.load(entry.storage, membership, choice.share);
  } else if (choice.launch == v1::LAUNCH_DAEMON && !record.suspended()) {
    serve(entry, choice.share);
  }

  group.start(std::move(membership), entry.storage->page());
  if (is_relayed(record.spec())) start_span(entry, std::move(lanes));
  record.set_group_id(group.membership.group_id());
  entry.expires.reset();
  try_save(entry);
  if (const std::string obstacle = entry.multicast_obstacle(); !obstacle.empty())
    choice.warning +=
        fmt::format("{}multicast is off, because {}", choice.warning.empty() ? "" : "; ", obstacle);
  for (const auto& worker : group.workers()) {
    if (!worker) continue;
    refusals_.erase(applicant_of(*worker));
    offer_grant(*worker, tokens_, group.membership, entry.storage, choice.warning);
  }
  changed_.notify_all();
  spdlog::info("{}: {} joined, of uid {}; {} launch, because {}", entry.key.label(),
               summarise(record.spec()), record.owner_uid(), name_of(choice.launch), choice.reason);
  if (!choice.warning.empty()) spdlog::warn("{}: {}", entry.key.label(), choice.warning);
}

/// Once all ranks have mapped the memory, and any other nodes are there.
void Registry::begin_running(Entry& entry) {
  WorkerGroup& group = *entry.group;
  if (group.attached_where([](const Worker& peer) { return !peer.mapped; }) != 0) return;
  if (entry.span && !entry.span->is_linked()) {
    if (const auto cause = read_cause(group.page().status))
      end_group(entry, entry.key.with_context(*cause), cause->what(), false);
    return;
  }
  if (!group.page().change.settle(group.membership.revision(), ChangeDecision::kCommitted)) return;
  group.mark_running();
  for (const auto& peer : group.workers()) {
    if (peer) peer->ready = true;
  }
  publish(entry);
  changed_.notify_all();
}

/// A replacement's waits are bounded by the reset that lets it in.
void Registry::await_others(Lock& lock, const Worker& worker, const std::function<bool()>& done) {
  while (!worker.refusal) {
    if (done()) return;
    if (worker.refusal) break;
    if (worker.cancelled()) fail(ErrorCode::kAborted, "the worker went away");
    const WorkerGroup& group = *worker.group;
    const bool joining = !group.has_started();
    const RankSet missing =
        joining ? group.vacant()
                : group.attached_where([](const Worker& peer) { return !peer.mapped; });
    const Refusal* refusal = find_refusal(worker);
    std::optional<Error> verdict;
    if (joining && refusal != nullptr && Clock::now() - worker.since >= kTimeoutAfterRefusal) {
      const Error& cause = refusal->error;
      verdict.emplace(cause.code(),
                      fmt::format("{} did not join after this refusal: {}",
                                  name_ranks(missing, group.first_rank()), cause.what()));
    } else if (!group.is_running() && missing != 0 && worker.is_overdue()) {
      verdict.emplace(
          ErrorCode::kTimeout,
          fmt::format("{} did not {} within {:g} s", name_ranks(missing, group.first_rank()),
                      joining ? "join" : "map the memory", worker.timeout_s()));
    }
    if (verdict) {
      end_group(*find(worker.key), worker.key.with_context(*verdict), verdict->what(), false);
    } else {
      changed_.wait_for(lock, kCancelCheck);
    }
  }
  throw Error(*worker.refusal);
}

void Registry::await_ready(const std::shared_ptr<Worker>& worker,
                           const v1::AttachRequest::Mapped& mapped) {
  Lock lock(mutex_);
  worker->mapped = mapped;
  worker->token.reset();
  changed_.notify_all();
  try {
    if (worker->join.has_returning()) {
      adopt(worker);
    } else if (!worker->group->is_running() && !worker->group->has_ended()) {
      throw_any_problem(*worker, mapped.problem(), "map it");
    }
  } catch (const Error& error) {
    if (worker->join.has_returning()) throw worker->key.with_context(error);
    end_group(*find(worker->key), worker->key.with_context(error), error.what(), false);
  }
  await_others(lock, *worker, [&] {
    if (!worker->group->is_running() && !worker->group->has_ended())
      begin_running(*find(worker->key));
    return worker->ready;
  });
  worker->page = worker->group->page_owner();
}

void Registry::receive(Worker& worker, const v1::AttachRequest& answer) {
  const Lock lock(mutex_);
  if (answer.has_released() && worker.pinned) {
    return pin(worker, worker.pinned_uid, lasting_bytes(worker.group->membership.layout()));
  }
  if (worker.unanswered == 0 ||
      !(answer.has_prepared() || answer.has_held() || answer.has_finished())) {
    fail_invalid("the worker answered what it was not asked");
  }
  --worker.unanswered;
  if (answer.has_prepared()) worker.prepared = answer.prepared();
  if (answer.has_held()) worker.held = answer.held();
  changed_.notify_all();
}

void Registry::depart(Worker& worker, bool cleanly) {
  // Before the lock, which a slow allocation may hold.
  if (const auto page = worker.page.lock(); page && !cleanly && !stopping_) {
    const v1::BufferSpec& spec = worker.join.spec();
    page->shared().status.lose(Reporter::kDaemon, only(worker.rank()), spec.world_size(),
                               spec.moe().mask_lost());
    executor_.wake();
  }
  const Lock lock(mutex_);
  worker.gone = true;
  worker.token.reset();
  worker.pinned.reset();
  worker.group.reset();
  changed_.notify_all();
  const EntryPtr entry = find(worker.key);
  if (stopping_ || !entry || !entry->group) return;
  WorkerGroup& group = *entry->group;
  group.forget(worker);
  if (std::ranges::none_of(group.workers(),
                           [&](const auto& other) { return other.get() == &worker; }))
    return publish(*entry);

  if (!group.is_running()) {
    const std::string message =
        fmt::format("rank {} went away while the ranks were joining", number_of(worker.join));
    return end_group(*entry, worker.key.with_context({ErrorCode::kAborted, message}), message,
                     false);
  }
  group.depart(worker.rank(), cleanly);
  follow_group(*entry, !cleanly);
}

void Registry::end_group(Entry& entry, const Error& verdict, const std::string& ending, bool lost) {
  const bool used = entry.has_group();
  if (used) {
    note_fault(entry);
    remember({entry.dump(ending), entry.record.group_id()});
  }
  for (const auto& worker : entry.group->workers()) {
    if (worker) relays_.withdraw_token(worker->join.join_token(), worker->caller.uid);
  }
  pin_masked(entry, first_ranks(kMaxRanks));
  std::exchange(entry.group, nullptr)->end(verdict);
  entry.stop_serving();
  changed_.notify_all();
  const Key key = entry.key;
  if (used) {
    become_idle(entry, lost);
  } else {
    entry.record.persistent() ? publish(entry) : remove(entry);
  }
  apply_config(key);
}

void Registry::become_idle(Entry& entry, bool lost) {
  v1::Record& record = entry.record;
  if (!record.persistent() && (!lost || config_.grace == 0s)) {
    spdlog::info("{}: freed", entry.key.label());
    return remove(entry);
  }
  record.set_group_id(0);
  if (record.persistent()) record.clear_absent_ranks();
  if (record.has_without_workers()) {
    *record.mutable_spec() = record.without_workers().spec();
    record.set_suspended(record.without_workers().suspended());
    record.clear_without_workers();
  }
  entry.expires.reset();
  if (!record.persistent()) {
    entry.expires = Clock::now() + config_.grace;
    record.set_suspended(false);
  }
  try_save(entry);
  // A lost worker may still write to the old memory, so the next group gets new.
  set_storage(entry, nullptr);
  try {
    allocate(entry);
  } catch (const Error& error) {
    spdlog::warn("{}: {}; the next join will try again", entry.key.label(), error.what());
  }
  publish(entry);
}

}  // namespace commd::daemon
