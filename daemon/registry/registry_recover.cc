// Taking over an earlier daemon's buffers. The records say what there was and whose it is; workers
// that come back bring the memory.
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include "daemon/buffer/negotiation.h"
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
constexpr auto kReturnPatience = 2s;

bool is_same_file(const UniqueFd& one, const UniqueFd& other) {
  struct stat first{};
  struct stat second{};
  return fstat(one.get(), &first) == 0 && fstat(other.get(), &second) == 0 &&
         first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

void validate_returning(const Join& join, std::int64_t granularity) {
  const v1::Membership& group = join.returning();
  if (group.layout_version() < kOldestLayoutVersion ||
      group.layout_version() > kNewestLayoutVersion) {
    fail(ErrorCode::kMismatch,
         "its group has layout version {}, and the daemon speaks {} to {}; upgrade the {}",
         group.layout_version(), kOldestLayoutVersion, kNewestLayoutVersion,
         group.layout_version() < kOldestLayoutVersion ? "client" : "daemon");
  }
  validate(group.spec());
  validate_layout(group, granularity);
  const bool can_launch =
      group.launch() == v1::LAUNCH_INLINE ||
      (group.launch() == v1::LAUNCH_DAEMON && group.spec().launch() != v1::LAUNCH_INLINE);
  const RankSet may_be_absent = group.spec().moe().elastic()
                                    ? first_ranks(group.spec().world_size()) & ~only(join.rank())
                                    : 0;
  if (group.group_id() == 0 || group.node() < 0 || group.node() >= count_nodes(group.spec()) ||
      (group.layout().absent_ranks() & ~may_be_absent) != 0 ||
      group.spec().world_size() != join.spec().world_size() ||
      group.device_uuids_size() != group.spec().world_size() ||
      group.device_uuids(join.rank()) != join.device().uuid() || !can_launch) {
    fail(ErrorCode::kInvalidArgument, "the worker's account of its group contradicts itself");
  }
}

ChunkOwners handed_back(const Member& member) {
  return ChunkOwners::handed_back_by(member.rank(), member.join.returning());
}

std::size_t count_handed_back(const Member& member) {
  return kFirstChunkFd +
         count_chunks(with_nothing_kept(member.join.returning().layout()), handed_back(member));
}

}  // namespace

void Registry::restore() {
  for (v1::Record& record : records_.load()) {
    const Key key = Key::from(record.key());
    Entry& entry = *(entries_[key] = std::make_shared<Entry>(Entry{key, std::move(record)}));
    has_inherited_ = has_inherited_ || entry.awaits_return() || !entry.record.from_config();
    if (entry.awaits_return()) {
      entry.expires = Clock::now() + kReturnPatience;
    } else {
      become_idle(entry, true);
    }
  }
  note_problem("records", records_.problem());
  if (!has_inherited_) check_consistency(config_);
  follow_config(!has_inherited_);
}

void Registry::offer_handback(Member& member) {
  validate_returning(member.join, platform_.granularity());
  static_cast<void>(find_adoptable(member));
  Claim claim{.uid = member.caller.uid, .wanted = count_handed_back(member)};
  member.handed_back = claim.handed_back.get_future();
  member.token = tokens_.issue(std::move(claim));
  member.offer.emplace().mutable_handback()->set_token(*member.token);
}

/// Null if the name is free, as when the record was lost. Throws if the worker may not come back.
Registry::EntryPtr Registry::find_adoptable(const Member& member) const {
  require_serving();
  const v1::Membership& group = member.join.returning();
  if (std::ranges::count(history_, group.group_id(), &Past::ended_group_id) > 0) {
    fail(ErrorCode::kAborted, "it was destroyed or given up while this worker was away");
  }
  EntryPtr entry = find(member.key);
  if (!entry) return nullptr;
  const v1::Record& record = entry->record;
  // The record is an earlier group's if the last daemon could not write this one's.
  if (entry->awaits_return() && record.group_id() != group.group_id())
    fail(ErrorCode::kUnavailable, "another group's workers may still come back to it");
  const bool idle = !entry->is_in_use();
  const bool is_unlike = find_difference(record, member.join.spec()) ||
                         !std::ranges::equal(record.device_uuids(), group.device_uuids());
  if (idle && !record.persistent() && (record.owner_uid() != member.caller.uid || is_unlike))
    return nullptr;
  require_use(config_, member.caller, record);
  // An edit of the config was taken up before this worker came. It can wait until it has left.
  if (idle && record.from_config() && is_unlike) return nullptr;
  // The last change of members may not have been recorded.
  const bool may_move = record.spec().moe().elastic() && !record.persistent() &&
                        record.spec().world_size() == group.spec().world_size();
  if ((!may_move && !std::ranges::equal(record.device_uuids(), group.device_uuids())) ||
      (!idle && record.group_id() != group.group_id())) {
    fail(ErrorCode::kConflict, "another group took its name while this worker was away");
  }
  if (const Session* session = entry->session.get()) {
    const bool same = session->membership.revision() == group.revision() &&
                      session->membership.launch() == group.launch() &&
                      session->membership.spec().has_moe() == group.spec().has_moe() &&
                      session->world_size() == group.spec().world_size();
    if (!same || !includes(session->absent(), member.rank())) {
      fail(ErrorCode::kAborted, "its group has gone on without rank {}", number_of(member.join));
    }
  }
  return entry;
}

void Registry::adopt(const std::shared_ptr<Member>& member) {
  const v1::Membership& group = member->join.returning();
  throw_any_problem(*member, member->mapped.value_or(v1::AttachRequest::Mapped()).problem(),
                    "hand it back");
  std::vector<UniqueFd> fds;
  try {
    if (member->handed_back.wait_for(0s) == std::future_status::ready)
      fds = member->handed_back.get();
  } catch (const std::future_error&) {  // NOLINT(bugprone-empty-catch): the token went unused
  }
  EntryPtr entry = find_adoptable(*member);
  const bool first = !entry || !entry->session;
  const v1::Layout layout = first ? with_nothing_kept(group.layout()) : entry->storage->layout();
  if (fds.size() != kFirstChunkFd + count_chunks(layout, handed_back(*member)) ||
      (!first && !is_same_file(fds[kPageFd], entry->storage->page()->fd))) {
    fail(ErrorCode::kInvalidArgument, "rank {} did not hand back its group's memory",
         number_of(member->join));
  }

  if (!entry) {
    if (const EntryPtr stale = find(member->key)) remove(*stale);
    if (config_.buffers.contains(member->key)) unapplied_.insert(member->key);
    entry = draft(member->key, member->caller.uid, group.spec());
    // A replacement asks for what this worker asked for.
    *entry->record.mutable_first_spec() = member->join.spec();
  }
  std::shared_ptr<Storage> storage = entry->storage;
  v1::Record record = entry->record;
  if (first) {
    // A change may have been taken after the record was last written.
    set_shape(*record.mutable_spec(), shape_of(group.spec()));
    record.mutable_spec()->set_launch(group.spec().launch());
    record.mutable_spec()->set_nodes(group.spec().nodes());
    record.mutable_spec()->set_no_peer_access(group.spec().no_peer_access());
    record.mutable_spec()->clear_arena_bytes();
    if (group.spec().has_arena_bytes())
      record.mutable_spec()->set_arena_bytes(group.spec().arena_bytes());
    *record.mutable_device_uuids() = group.device_uuids();
    record.set_absent_ranks(layout.absent_ranks());
    record.set_suspended(group.suspended());
    record.set_group_id(group.group_id());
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
    ledger_.require_room(record.owner_uid(), storage->devices(),
                         storage->rank_bytes() - (recorded ? allowed_bytes : 0));
    for (const std::string& uuid : record.device_uuids()) {
      if (!uuid.empty() &&
          (!recorded || std::ranges::count(entry->record.device_uuids(), uuid) == 0))
        require_device(config_, member->caller.uid, uuid);
    }
  }
  storage->adopt(member->rank(), handed_back(*member), std::span(fds).subspan(kControlFd));

  if (first) {
    entry->record = std::move(record);
    entry->session = std::make_shared<Session>(member->key, group, storage->page());
    entry->expires.reset();
    set_storage(*entry, storage);
    entries_[member->key] = entry;
    try_save(*entry);
  }
  entry->session->seat(member);
  member->session = entry->session;
  member->ready = true;
  follow_group(*entry, true);
  changed_.notify_all();
}

}  // namespace commd::daemon
