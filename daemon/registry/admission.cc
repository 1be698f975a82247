#include "daemon/registry/admission.h"

#include <spdlog/spdlog.h>

#include <bit>

#include "daemon/auth/random_id.h"
#include "daemon/buffer/change.h"
#include "daemon/buffer/placement.h"
#include "daemon/buffer/two_phase_commit.h"
#include "daemon/registry/newcomers.h"
#include "daemon/spec/sizing.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/names.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

constexpr std::chrono::seconds kRefusalLife{30};
constexpr std::chrono::seconds kTimeoutAfterRefusal{5};
constexpr std::size_t kMaxRefusals = 1024;

RankSet as_set(int rank) { return rank >= 0 && rank < kMaxRanks ? only(rank) : 0; }

v1::Membership first_membership(const WorkerGroup& group, const v1::Record& record,
                                const Storage& storage, const LaunchChoice& choice) {
  v1::Membership membership;
  membership.set_group_id(random_id());
  membership.set_generation(1);
  membership.set_node(group.node());
  *membership.mutable_job() = group.membership.job();
  // A worker that loses the daemon now learns from this decision whether the others have begun.
  membership.set_revision(storage.page()->shared().change.open());
  membership.set_layout_version(kLayoutVersion);
  *membership.mutable_spec() = record.spec();
  membership.set_suspended(record.suspended());
  *membership.mutable_layout() = storage.layout();
  *membership.mutable_device_uuids() = record.device_uuids();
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

/// What the workers had before a checkpoint, if they are back from one. A rank may have left just
/// before it heard of the last change.
const v1::Membership* find_restored(const WorkerGroup& group) {
  const v1::Membership* latest = nullptr;
  for (const Join& join : group.joins()) {
    if (join.has_restoring() &&
        (latest == nullptr || join.restoring().revision() > latest->revision()))
      latest = &join.restoring();
  }
  return latest;
}

void fail_group(ManagedBuffer& buffer, const Error& cause) {
  buffer.end_group(buffer.key().with_context(cause), cause.what(), false);
}

}  // namespace

v1::AttachResponse Admission::join(const std::shared_ptr<Worker>& worker) {
  Lock lock(services_.mutex);
  const bool returning = worker->join.has_returning();
  require_wanted(worker->cancelled);
  try {
    if (!returning) drop_stale_refusals(*worker);
    validate(worker->join);
    std::ignore = services_.platform.find_device(worker->join.device().uuid());
    require_device(services_.config, worker->caller.uid, worker->join.device().uuid());
    returning ? recovery_.offer_handback(*worker) : await_place(services_, lock, buffers_, worker);
    if (!returning && !worker->group) {
      const BufferPtr buffer = admit(worker);
      if (worker->group->vacant() == 0) {
        buffer->await_turn(lock, worker->cancelled, false);
        if (!worker->group->has_ended()) grant_memory(lock, *buffer);
      }
      buffer->publish();
    }
  } catch (const Error& error) {
    if (worker->refusal) throw Error(*worker->refusal);
    // A returning worker tries again many times a second.
    if (!returning || error.code() != ErrorCode::kUnavailable) {
      spdlog::warn("{}: refused rank {} to {}: {}", worker->key.label(), number_of(worker->join),
                   worker->caller.label(), error.what());
    }
    if (!returning) refuse(*worker, error);
    throw worker->key.with_context(error);
  }
  try {
    await_others(lock, *worker, [&] { return worker->offer.has_value(); });
  } catch (const Error&) {
    // A worker knows to try again only if it has had the tentative grant. It hears the error next.
    if (!worker->offer || !worker->offer->grant().is_tentative()) throw;
  }
  return worker->offer.value_or(v1::AttachResponse());
}

Admission::Applicant Admission::applicant_of(const Worker& worker) {
  const v1::Job& job = worker.join.job();
  return {worker.caller.uid, worker.key,
          job.group_token().empty() ? job.name() : job.group_token()};
}

/// A refusal spares the ranks that come later a long wait for peers that have given up. It lapses
/// with time, and when one of those peers tries again.
void Admission::drop_stale_refusals(const Worker& worker) {
  std::erase_if(refusals_, [&, own = applicant_of(worker), now = Clock::now()](const auto& item) {
    return item.second.time + kRefusalLife < now ||
           (item.first == own && (item.second.told & as_set(worker.rank())) != 0);
  });
}

void Admission::forget_refusals(uid_t uid, const Key& key) {
  std::erase_if(refusals_, [&](const auto& item) {
    return std::get<uid_t>(item.first) == uid && std::get<Key>(item.first) == key;
  });
}

/// Null also for a process that began after the refusal, since its job has started again.
const Admission::Refusal* Admission::find_refusal(const Worker& worker) const {
  const auto found = refusals_.find(applicant_of(worker));
  if (found == refusals_.end()) return nullptr;
  const auto before_join =
      std::chrono::floor<std::chrono::milliseconds>(worker.since - found->second.time);
  return before_join.count() <= worker.join.age_ms() ? &found->second : nullptr;
}

/// One bad join fails the ranks that are waiting for the group to fill. It never fails a group that
/// is full without it, nor another user's or another job's.
void Admission::refuse(const Worker& worker, const Error& error) {
  services_.relays.withdraw_token(worker.join.join_token(), worker.caller.uid);
  const BufferPtr buffer = buffers_.find(worker.key);
  const std::shared_ptr<WorkerGroup> group = buffer ? buffer->group() : nullptr;
  const bool comes_later =
      worker.join.first_ranks() != 0 && (as_set(worker.rank()) & founders(worker.join)) == 0;
  const bool is_full = group && (group->has_started() || group->vacant() == 0);
  if (services_.stopping || comes_later || (is_full && worker.group != group) ||
      (buffer && !buffers_.find(worker.caller, worker.key)))
    return;
  const bool forming = group && group->is_of_job(worker.join.job());
  const RankSet told = as_set(worker.rank()) | (forming ? group->attached() : 0);
  if (forming) fail_group(*buffer, error);
  if (refusals_.size() < kMaxRefusals)
    refusals_.insert_or_assign(applicant_of(worker), Refusal{error, told, Clock::now()});
}

BufferPtr Admission::admit(const std::shared_ptr<Worker>& worker) {
  const Join& join = worker->join;
  BufferPtr buffer = buffers_.find(worker->key);
  if (buffer && buffer->group()) buffer->group()->require_job(join.job());
  // A buffer in its grace time passes on its memory, to keep the room, and nothing else.
  std::shared_ptr<Storage> room;
  if (buffer && !buffer->group() && !buffer->record().persistent()) {
    if (buffer->record().owner_uid() == worker->caller.uid) room = buffer->storage();
    std::exchange(buffer, nullptr)->remove();
  }
  if (!buffer) {
    buffer = buffers_.add(buffers_.draft(worker->key, worker->caller.uid, join.spec()));
    buffer->commit(buffer->record(), {room});
  }
  const v1::Record& record = buffer->record();
  if (auto difference = find_difference(record, join)) throw Error(*difference);
  if (!buffer->group()) {
    buffer->set_group(std::make_shared<WorkerGroup>(worker->key, join.spec().world_size(),
                                                    founders(join), join.node(), join.job()));
  }
  WorkerGroup& group = *buffer->group();
  v1::BufferSpec launch_only = record.spec();
  launch_only.set_launch(join.spec().launch());
  if (auto difference = find_difference(with_asked_launch(record.spec(), group), launch_only))
    throw Error(*difference);
  check_node(group, *worker);
  group.require_free(*worker);
  if (group.enrolled() != founders(join)) {
    fail(ErrorCode::kMismatch, "it is starting with {}, but {} was asked for",
         name_ranks(group.enrolled()), name_ranks(founders(join)));
  }
  group.attach(worker);
  worker->group = buffer->group();
  return buffer;
}

void Admission::check_node(const WorkerGroup& group, const Worker& worker) {
  const Join& join = worker.join;
  if (join.node() != group.node()) {
    fail(ErrorCode::kMismatch,
         "rank {} belongs on node {}, but this daemon has ranks of node {}; give each node's "
         "workers consecutive ranks",
         number_of(join), join.node(), group.node());
  }
  services_.relays.check_token(join.join_token(), worker.caller.uid, join.spec(), join.node());
  for (const auto& peer : group.workers()) {
    if (peer && peer->join.join_token() != join.join_token()) {
      fail(ErrorCode::kMismatch, "ranks {} and {} gave different join tokens",
           number_of(peer->join), number_of(join));
    }
  }
}

void Admission::grant_memory(Lock& lock, ManagedBuffer& buffer) {
  const auto turn = buffer.take_turn();
  const std::shared_ptr<WorkerGroup> group = buffer.group();
  if (!buffer.record().spec().no_peer_access()) {
    try_peer_access(services_, lock, devices_of(services_.platform, group->joins()),
                    group->joins());
    buffer.require_unchanged(group.get());
  }
  if (const Join& first = group->joins().at(std::countr_zero(group->enrolled()));
      first.has_purpose())
    buffers_.set_purpose(buffer, first.purpose(), first.device().uuid());
  v1::Record record = buffer.record();
  const v1::BufferSpec asked = with_asked_launch(record.spec(), *group);
  if (!record.persistent()) {
    *record.mutable_spec() = asked;
    for (const Join& join : group->joins()) record.add_device_uuids(join.device().uuid());
  }
  for (const auto& worker : group->workers()) {
    if (worker) require_same_device(record, worker->join);
  }
  record.set_absent_ranks(first_ranks(group->world_size()) & ~group->enrolled());
  const v1::Membership* restored = find_restored(*group);
  if (restored != nullptr) {
    validate_layout(*restored, services_.platform.granularity());
    restore_sizes(record, restored->spec());
  }
  const std::string relay_reason = decide_relay(services_, record, group->joins());
  const bool lacks_peer_access =
      record.spec().no_peer_access() != buffer.record().spec().no_peer_access();
  LaunchChoice choice = choose_launch(services_.platform, record, asked.launch(), group->joins());
  // Such workers ask for the launch mode that they had, whoever chose it.
  if (restored != nullptr && restored->launch() == choice.launch)
    choice.reason = plain(restored->launch_reason());
  // An MoE buffer's staging is large, and inline launch has no use for it.
  if (!record.persistent() && asked.has_moe() && choice.launch == v1::LAUNCH_INLINE)
    record.mutable_spec()->set_launch(v1::LAUNCH_INLINE);
  if (!record.persistent() || record.absent_ranks() != buffer.record().absent_ranks() ||
      lacks_peer_access || restored != nullptr)
    buffer.release_memory();
  ManagedBuffer::Reservation memory{buffer.storage()};
  if (!memory.storage)
    memory =
        buffer.reserve_all(&lock, record, restored != nullptr ? restored->layout() : v1::Layout());
  v1::Membership membership = first_membership(*group, record, *memory.storage, choice);
  membership.set_relay_reason(relay_reason);
  buffer.start_group(lock, record, std::move(memory), std::move(membership), choice.share);

  const auto warn = [&](const std::string& text) {
    choice.warning += (choice.warning.empty() ? "" : "; ") + text;
  };
  if (lacks_peer_access) warn("NCCL carries its traffic, because " + relay_reason);
  if (const std::string obstacle = buffer.describe().multicast_obstacle(); !obstacle.empty())
    warn("multicast is off, because " + obstacle);
  for (const auto& worker : group->workers()) {
    if (!worker) continue;
    refusals_.erase(applicant_of(*worker));
    offer_grant(*worker, services_.tokens, group->membership, buffer.storage(), choice.warning)
        .set_is_tentative(choice.is_tentative);
  }
  spdlog::info("{}: {} joined, of uid {}; {} launch, because {}", buffer.key().label(),
               summarise(record.spec()), record.owner_uid(), name_of(choice.launch), choice.reason);
  if (!choice.warning.empty()) spdlog::warn("{}: {}", buffer.key().label(), choice.warning);
}

void Admission::begin_running(ManagedBuffer& buffer) {
  WorkerGroup& group = *buffer.group();
  if (group.attached_where([](const Worker& peer) { return !peer.mapped; }) != 0) return;
  if (!buffer.data_path()->is_linked()) {
    if (const auto cause = read_cause(group.page().status)) fail_group(buffer, *cause);
    return;
  }
  if (!group.page().change.settle(group.membership.revision(), ChangeDecision::kCommitted)) return;
  group.mark_running();
  for (const auto& peer : group.workers()) {
    if (peer) peer->ready = true;
  }
  buffer.publish();
  services_.changed.notify_all();
}

/// A replacement's waits are bounded by the reset that lets it in.
void Admission::await_others(Lock& lock, const Worker& worker, const std::function<bool()>& done) {
  while (!worker.refusal) {
    if (done()) return;
    if (worker.refusal) break;
    if (worker.cancelled()) fail(ErrorCode::kAborted, "the worker went away");
    const WorkerGroup& group = *worker.group;
    const bool joining = !group.has_started();
    const RankSet missing =
        joining ? group.vacant()
                : group.attached_where([](const Worker& peer) { return !peer.mapped; });
    const auto names = [&] { return name_ranks(missing, group.first_rank()); };
    const Refusal* refusal = joining && missing != 0 ? find_refusal(worker) : nullptr;
    if (refusal != nullptr && Clock::now() - worker.since >= kTimeoutAfterRefusal) {
      fail_group(*buffers_.find(worker.key),
                 {refusal->error.code(), fmt::format("{} did not join after this refusal: {}",
                                                     names(), refusal->error.what())});
    } else if (!group.is_running() && missing != 0 && worker.is_overdue()) {
      fail_group(*buffers_.find(worker.key),
                 {ErrorCode::kTimeout,
                  fmt::format("{} did not {} within {:g} s", names(),
                              joining ? "join" : "map the memory", worker.timeout_s())});
    } else {
      services_.wait(lock);
    }
  }
  throw Error(*worker.refusal);
}

void Admission::await_ready(const std::shared_ptr<Worker>& worker,
                            const v1::AttachRequest::Mapped& mapped) {
  Lock lock(services_.mutex);
  worker->mapped = mapped;
  worker->token.reset();
  services_.changed.notify_all();
  const auto is_mapping = [&] {
    return !worker->group->is_running() && !worker->group->has_ended();
  };
  try {
    if (worker->join.has_returning()) {
      recovery_.adopt(lock, worker);
    } else if (is_mapping()) {
      throw_any_problem(*worker, mapped.problem(), "map it");
    }
  } catch (const Error& error) {
    if (worker->join.has_returning()) throw worker->key.with_context(error);
    fail_group(*buffers_.find(worker->key), error);
  }
  await_others(lock, *worker, [&] {
    if (is_mapping()) begin_running(*buffers_.find(worker->key));
    return worker->ready;
  });
  worker->page = worker->group->page_owner();
}

void Admission::receive(Worker& worker, const v1::AttachRequest& answer) {
  const Lock lock(services_.mutex);
  if (answer.has_released() && worker.pinned) {
    return pin(services_, worker, worker.pinned_uid,
               lasting_bytes(worker.group->membership.layout()));
  }
  if (worker.unanswered == 0 ||
      !(answer.has_prepared() || answer.has_held() || answer.has_finished()))
    fail_invalid("the worker answered what it was not asked");
  --worker.unanswered;
  if (answer.has_prepared()) worker.prepared = answer.prepared();
  if (answer.has_held()) worker.held = answer.held();
  services_.changed.notify_all();
}

void Admission::depart(Worker& worker, bool cleanly) {
  // Its peers hear of a death before this waits for the lock.
  if (const auto page = worker.page.lock(); page && !cleanly && !services_.stopping) {
    const v1::BufferSpec& spec = worker.join.spec();
    page->shared().status.lose(Reporter::kDaemon, only(worker.rank()), spec.world_size(),
                               spec.moe().mask_lost());
    services_.executor.wake();
  }
  Lock lock(services_.mutex);
  worker.gone = true;
  worker.token.reset();
  worker.pinned.reset();
  worker.group.reset();
  services_.changed.notify_all();
  const BufferPtr buffer = buffers_.find(worker.key);
  if (services_.stopping || !buffer || !buffer->group()) return;
  WorkerGroup& group = *buffer->group();
  if (cleanly) group.expect_back(worker);
  group.forget(worker);
  if (group.attached_where([&](const Worker& other) { return &other == &worker; }) == 0)
    return buffer->publish();
  if (!group.is_running()) {
    return fail_group(
        *buffer, {ErrorCode::kAborted, fmt::format("rank {} went away while the ranks were joining",
                                                   number_of(worker.join))});
  }
  group.depart(worker.rank(), cleanly);
  buffer->follow_group(lock, !cleanly);
}

}  // namespace commd::daemon
