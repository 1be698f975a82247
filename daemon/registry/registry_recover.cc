// Taking over an earlier daemon's buffers. The records say what there was and whose it is; workers
// that come back bring the memory.
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include "daemon/buffer/two_phase_commit.h"
#include "daemon/registry/config_check.h"
#include "daemon/registry/registry.h"
#include "daemon/spec/sizing.h"
#include "kernels/base/fail.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

using namespace std::chrono_literals;

// How long a name is kept for a group of which no worker is back. Later ones may still find it
// free.
constexpr auto kReturnTimeout = 2s;

bool is_same_file(const UniqueFd& one, const UniqueFd& other) {
  struct stat first{};
  struct stat second{};
  return fstat(one.get(), &first) == 0 && fstat(other.get(), &second) == 0 &&
         first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

void validate_returning(const Join& join, std::int64_t granularity) {
  const v1::Membership& membership = join.returning();
  if (membership.layout_version() < kOldestLayoutVersion ||
      membership.layout_version() > kNewestLayoutVersion) {
    fail(ErrorCode::kMismatch,
         "its group has layout version {}, and the daemon speaks {} to {}; upgrade the {}",
         membership.layout_version(), kOldestLayoutVersion, kNewestLayoutVersion,
         membership.layout_version() < kOldestLayoutVersion ? "client" : "daemon");
  }
  validate(membership.spec());
  validate_layout(membership, granularity);
  const bool can_launch =
      membership.launch() == v1::LAUNCH_INLINE ||
      (membership.launch() == v1::LAUNCH_DAEMON && membership.spec().launch() != v1::LAUNCH_INLINE);
  const RankSet may_be_absent =
      membership.spec().moe().elastic()
          ? first_ranks(membership.spec().world_size()) & ~only(join.rank())
          : 0;
  if (membership.group_id() == 0 || membership.node() < 0 ||
      membership.node() >= count_nodes(membership.spec()) ||
      (membership.layout().absent_ranks() & ~may_be_absent) != 0 ||
      membership.spec().world_size() != join.spec().world_size() ||
      membership.device_uuids_size() != membership.spec().world_size() ||
      membership.device_uuids(join.rank()) != join.device().uuid() || !can_launch) {
    fail_invalid("the worker's account of its group contradicts itself");
  }
}

ChunkOwners handed_back(const Worker& worker) {
  return ChunkOwners::handed_back_by(worker.rank(), worker.join.returning());
}

std::size_t count_handed_back(const Worker& worker) {
  return kFirstChunkFd +
         count_chunks(with_nothing_kept(worker.join.returning().layout()), handed_back(worker));
}

}  // namespace

void Registry::restore() {
  for (v1::Record& record : records_.load()) {
    const Key key = Key::from(record.key());
    Entry& entry = *(entries_[key] = std::make_shared<Entry>(Entry{key, std::move(record)}));
    has_inherited_ = has_inherited_ || entry.awaits_return() || !entry.record.from_config();
    if (entry.awaits_return()) {
      entry.expires = Clock::now() + kReturnTimeout;
    } else {
      become_idle(entry, true);
    }
  }
  note_problem("records", records_.problem());
  if (!has_inherited_) check_consistency(config_);
  follow_config(!has_inherited_);
}

void Registry::offer_handback(Worker& worker) {
  validate_returning(worker.join, platform_.granularity());
  static_cast<void>(find_adoptable(worker));
  Claim claim{.uid = worker.caller.uid, .wanted = count_handed_back(worker)};
  worker.handed_back = claim.handed_back.get_future();
  worker.token = tokens_.issue(std::move(claim));
  worker.offer.emplace().mutable_handback()->set_token(*worker.token);
}

/// Null if the name is free, as when the record was lost. Throws if the worker may not come back.
Registry::EntryPtr Registry::find_adoptable(const Worker& worker) const {
  require_serving();
  const v1::Membership& membership = worker.join.returning();
  if (std::ranges::count(history_, membership.group_id(), &Past::ended_group_id) > 0) {
    fail(ErrorCode::kAborted, "it was destroyed or given up while this worker was away");
  }
  EntryPtr entry = find(worker.key);
  if (!entry) return nullptr;
  const v1::Record& record = entry->record;
  // The record is an earlier group's if the last daemon could not write this one's.
  if (entry->awaits_return() && record.group_id() != membership.group_id())
    fail(ErrorCode::kUnavailable, "another group's workers may still come back to it");
  const bool idle = !entry->is_in_use();
  const bool is_unlike = find_difference(record, worker.join.spec()) ||
                         !std::ranges::equal(record.device_uuids(), membership.device_uuids());
  if (idle && !record.persistent() && (record.owner_uid() != worker.caller.uid || is_unlike))
    return nullptr;
  require_use(config_, worker.caller, record);
  // An edit of the config was taken up before this worker came. It can wait until it has left.
  if (idle && record.from_config() && is_unlike) return nullptr;
  // The last change of members may not have been recorded.
  const bool may_move = record.spec().moe().elastic() && !record.persistent() &&
                        record.spec().world_size() == membership.spec().world_size();
  if ((!may_move && !std::ranges::equal(record.device_uuids(), membership.device_uuids())) ||
      (!idle && record.group_id() != membership.group_id())) {
    fail(ErrorCode::kConflict, "another group took its name while this worker was away");
  }
  if (const WorkerGroup* group = entry->group.get()) {
    const bool same = group->membership.revision() == membership.revision() &&
                      group->membership.launch() == membership.launch() &&
                      group->membership.spec().has_moe() == membership.spec().has_moe() &&
                      group->world_size() == membership.spec().world_size();
    if (!same || !includes(group->absent(), worker.rank())) {
      fail(ErrorCode::kAborted, "its group has gone on without rank {}", number_of(worker.join));
    }
  }
  return entry;
}

void Registry::adopt(const std::shared_ptr<Worker>& worker) {
  const v1::Membership& membership = worker->join.returning();
  throw_any_problem(*worker, worker->mapped.value_or(v1::AttachRequest::Mapped()).problem(),
                    "hand it back");
  std::vector<UniqueFd> fds;
  try {
    if (worker->handed_back.wait_for(0s) == std::future_status::ready)
      fds = worker->handed_back.get();
  } catch (const std::future_error&) {  // NOLINT(bugprone-empty-catch): the token went unused
  }
  EntryPtr entry = find_adoptable(*worker);
  const bool first = !entry || !entry->group;
  const v1::Layout layout =
      first ? with_nothing_kept(membership.layout()) : entry->storage->layout();
  if (fds.size() != kFirstChunkFd + count_chunks(layout, handed_back(*worker)) ||
      (!first && !is_same_file(fds[kPageFd], entry->storage->page()->fd))) {
    fail_invalid("rank {} did not hand back its group's memory", number_of(worker->join));
  }

  if (!entry) {
    if (const EntryPtr stale = find(worker->key)) remove(*stale);
    if (config_.buffers.contains(worker->key)) unapplied_.insert(worker->key);
    entry = draft(worker->key, worker->caller.uid, membership.spec());
    // A replacement asks for what this worker asked for.
    *entry->record.mutable_first_spec() = worker->join.spec();
  }
  std::shared_ptr<Storage> storage = entry->storage;
  v1::Record record = entry->record;
  if (first) {
    // A change may have been taken after the record was last written.
    set_shape(*record.mutable_spec(), shape_of(membership.spec()));
    record.mutable_spec()->set_launch(membership.spec().launch());
    record.mutable_spec()->set_nodes(membership.spec().nodes());
    record.mutable_spec()->set_no_peer_access(membership.spec().no_peer_access());
    record.mutable_spec()->clear_arena_bytes();
    if (membership.spec().has_arena_bytes())
      record.mutable_spec()->set_arena_bytes(membership.spec().arena_bytes());
    *record.mutable_device_uuids() = membership.device_uuids();
    record.set_absent_ranks(layout.absent_ranks());
    record.set_suspended(membership.suspended());
    record.set_group_id(membership.group_id());
    if (record.suspended() != entry->record.suspended() ||
        record.spec().SerializeAsString() != entry->record.spec().SerializeAsString())
      keep_operators_state(entry->record, record);
    storage = std::make_shared<Storage>(
        platform_, devices_of(record), layout,
        std::make_shared<Page>(std::move(fds[kPageFd]), std::move(fds[kDoorbellFd])));
    // What the last daemon allowed stands, even if the limits are lower now.
    const v1::Layout allowed =
        plan_layout(entry->record.spec(), entry->record.suspended(), platform_.granularity());
    const bool recorded = entry->awaits_return() || entry->storage;
    const std::int64_t allowed_bytes = with_padding(total_bytes(memory_use(allowed)),
                                                    std::ssize(kRegions) * platform_.granularity());
    quotas_.require_room(record.owner_uid(), storage->devices(),
                         storage->rank_bytes() - (recorded ? allowed_bytes : 0));
    for (const std::string& uuid : record.device_uuids()) {
      if (!uuid.empty() &&
          (!recorded || std::ranges::count(entry->record.device_uuids(), uuid) == 0))
        require_device(config_, worker->caller.uid, uuid);
    }
  }
  storage->adopt(worker->rank(), handed_back(*worker), std::span(fds).subspan(kControlFd));

  if (first) {
    entry->record = std::move(record);
    entry->group = std::make_shared<WorkerGroup>(worker->key, membership, storage->page());
    entry->expires.reset();
    set_storage(*entry, storage);
    entries_[worker->key] = entry;
    try_save(*entry);
  }
  entry->group->attach(worker);
  worker->group = entry->group;
  worker->ready = true;
  follow_group(*entry, true);
  changed_.notify_all();
}

}  // namespace commd::daemon
