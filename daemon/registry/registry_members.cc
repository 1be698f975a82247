// Workers that enter a running group, and ranks that drop out of an elastic one.
#include <spdlog/spdlog.h>

#include "daemon/registry/registry.h"
#include "kernels/base/fail.h"
#include "kernels/core/names.h"
#include "proto/convert.h"
#include "proto/ipc/presence.h"

namespace commd::daemon {
namespace {

/// How many of the group's workers, and of those that wait for it, use the GPU.
int count_sharers(const WorkerGroup& group, const std::string& uuid) {
  const auto shares = [&](const std::shared_ptr<Worker>& worker) {
    return worker && worker->join.device().uuid() == uuid;
  };
  return static_cast<int>(std::ranges::count_if(group.workers(), shares) +
                          std::ranges::count_if(group.replacements, shares));
}

}  // namespace

/// While an earlier group holds the buffer, a worker waits for it to leave, or for a reset to let
/// the worker into it. Which will come is not known yet.
void Registry::await_place(Lock& lock, const std::shared_ptr<Worker>& worker) {
  const bool founds = includes(founders(worker->join), worker->rank());
  while (!worker->group) {
    require_serving();
    const EntryPtr entry = find(worker->key);
    if (entry) require_use(config_, worker->caller, entry->record);
    const std::shared_ptr<WorkerGroup> group = entry ? entry->group : nullptr;
    const bool held = group ? group->is_running() : entry && entry->awaits_return();
    if (!held && founds) return;
    const std::optional<std::string> obstacle = held ? find_obstacle(*entry, worker) : "";
    if (!obstacle) return;

    if (worker->is_overdue() || worker->cancelled()) {
      if (!held) {
        fail(ErrorCode::kTimeout, "after {:g} s it has no group, and rank {} is not in first_ranks",
             worker->timeout_s(), worker->rank());
      }
      if (group && !includes(group->enrolled(), worker->rank())) {
        fail(ErrorCode::kTimeout, "after {:g} s rank {} has not been let in, since {}",
             worker->timeout_s(), worker->rank(), *obstacle);
      }
      fail(ErrorCode::kTimeout,
           "after {:g} s it is still held by {} of an earlier group; this worker cannot replace "
           "one, since {}",
           worker->timeout_s(),
           group ? name_ranks(group->attached() | group->absent(), group->first_rank()) : "workers",
           *obstacle);
    }
    changed_.wait_for(lock, kCancelCheck);
  }
}

/// Lines a worker up if it fits, and returns what keeps it waiting; nothing if it has no hope. A
/// group that is whole will not make way, so then this throws what is wrong with a newcomer.
std::optional<std::string> Registry::find_obstacle(Entry& entry,
                                                   const std::shared_ptr<Worker>& worker) {
  const std::optional<Error> difference = find_difference(entry.record, worker->join.spec());
  if (!entry.group) return difference ? difference->what() : "none is back yet";
  follow_mask(entry);
  WorkerGroup& group = *entry.group;
  const int rank = worker->rank();
  const bool whole = group.vacant() == 0 && group.absent() == 0 && !group.has_failed();
  const bool is_new = !includes(group.enrolled(), rank);
  if (whole && !is_new) return std::nullopt;
  try {
    // A reset that expected it may have ended.
    if (!group.is_of_job(worker->join.job())) group.forget(*worker);
    group.require_job(worker->join.job());
    if (difference) throw Error(*difference);
    if (includes(group.attached(), rank)) group.rivals.insert(worker.get());
    if (includes(group.absent(), rank)) return "its rank's worker may still come back";
    if (group.replacements.at(rank) != worker) {
      group.require_free(*worker);
      if (is_new && is_present(group.page_owner()->fd.get(), rank))
        return "its last worker has not closed the buffer";
      queue(entry, worker);
    }
  } catch (const Error& error) {
    if (whole) throw;
    return error.what();
  }
  return is_new ? "the members have not called change_members(), nor has anyone run `commctl admit`"
                : "the survivors have not called reset(), nor has anyone run `commctl reset`";
}

void Registry::queue(Entry& entry, const std::shared_ptr<Worker>& worker) {
  require_replaceable(entry, *worker);
  entry.group->replacements.at(worker->rank()) = worker;
  entry.group->rivals.erase(worker.get());
  spdlog::info("{}: {} waits to {} rank {}", worker->key.label(), worker->caller.label(),
               includes(entry.group->enrolled(), worker->rank()) ? "replace" : "join as",
               number_of(worker->join));
  publish(entry);
  changed_.notify_all();
}

/// The survivors' graphs are fixed, so a replacement must fit what they were captured for.
void Registry::require_replaceable(const Entry& entry, const Worker& worker) const {
  const WorkerGroup& group = *entry.group;
  const v1::Membership& membership = group.membership;
  const Join& join = worker.join;
  if (join.node() != group.node())
    fail(ErrorCode::kMismatch, "this daemon is its node {}, not node {}", group.node(),
         join.node());
  if (!group.is_elastic() || entry.record.persistent()) require_same_device(entry.record, join);
  if (join.spec().launch() != v1::LAUNCH_UNSPECIFIED &&
      join.spec().launch() != membership.launch()) {
    fail(ErrorCode::kMismatch, "its group has launch {}, but {} was asked for",
         name_of(membership.launch()), name_of(join.spec().launch()));
  }
  const bool too_old = join.newest_layout_version() < membership.layout_version();
  if (too_old || join.oldest_layout_version() > membership.layout_version()) {
    fail(ErrorCode::kMismatch, "its group has layout version {}; upgrade {}",
         membership.layout_version(), too_old ? "this client" : "the other ranks' clients");
  }
  if (platform_.backend() == v1::BACKEND_HOST) return;
  const RankSet unreached = group.attached_where([&](const Worker& peer) {
    const std::string& uuid = peer.join.device().uuid();
    return uuid != join.device().uuid() &&
           std::ranges::count(join.device().peer_uuids(), uuid) == 0;
  });
  if ((membership.launch() == v1::LAUNCH_INLINE && unreached != 0) ||
      (membership.concurrent_with_daemon() && !join.device().mps()) ||
      join.device().sm_count() < membership.sm_count()) {
    fail(ErrorCode::kMismatch,
         "a new worker needs to see the same GPUs as its group, and to have its SMs and MPS");
  }
  if (group.is_elastic() &&
      count_sharers(group, join.device().uuid()) >= membership.ranks_per_gpu()) {
    fail(ErrorCode::kMismatch, "its group's kernels are sized for {} on a GPU, and {} is full",
         membership.ranks_per_gpu() == 1 ? "one rank"
                                         : fmt::format("{} ranks", membership.ranks_per_gpu()),
         join.device().uuid());
  }
}

v1::Buffer Registry::mask(Caller caller, const Key& key, RankSet ranks,
                          const Cancelled& cancelled) {
  Lock lock(mutex_);
  const EntryPtr entry = find_visible(caller, key);
  try {
    require_elastic(entry->record.spec(), ranks);
    if (ranks == 0) fail_invalid("no rank was named");
    await_turn(lock, *entry, cancelled, true);
    require_serving();
    if (entry->awaits_return()) fail(ErrorCode::kUnavailable, "its workers are not back yet");
    if (!entry->group || !entry->group->is_running())
      fail(ErrorCode::kConflict, "no group is running on it");
    if (!entry->group->page().status.mask(ranks, entry->group->world_size()))
      fail_invalid("masking {} would leave it with no rank; destroy it instead", name_ranks(ranks));
  } catch (const Error& error) {
    throw key.with_context(error);
  }
  spdlog::info("{}: {} asked to mask {}", key.label(), caller.label(), name_ranks(ranks));
  follow_group(*entry, true);
  return entry->describe();
}

/// A change has its own idea of who is there, and so goes first.
void Registry::follow_mask(Entry& entry) {
  if (entry.changing || !entry.group || !entry.group->is_running()) return;
  WorkerGroup& group = *entry.group;
  const RankSet gone = group.follow_mask();
  if (gone == 0) return;
  executor_.wake();
  pin_masked(entry, entry.record.absent_ranks());
  spdlog::warn("{}: goes on without {}; its members, version {}, are {}", entry.key.label(),
               name_ranks(gone), group.page().status.rank_mask().version(),
               name_ranks(group.enrolled()));
  changed_.notify_all();
}

/// For when the buffer's own charge no longer covers `ranks`.
void Registry::pin_masked(const Entry& entry, RankSet ranks) {
  for (int rank = 0; entry.group && rank < entry.group->world_size(); ++rank) {
    const std::shared_ptr<Worker>& worker = entry.group->masked(rank);
    if (includes(ranks, rank) && worker && !worker->pinned)
      pin(*worker, entry.record.owner_uid(), lasting_bytes(entry.group->membership.layout()));
  }
}

}  // namespace commd::daemon
