#include "daemon/registry/recovery.h"

#include <sys/stat.h>

#include "daemon/buffer/placement.h"
#include "daemon/buffer/two_phase_commit.h"
#include "daemon/spec/sizing.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

bool is_same_file(const UniqueFd& one, const UniqueFd& other) {
  struct stat first{};
  struct stat second{};
  return fstat(one.get(), &first) == 0 && fstat(other.get(), &second) == 0 &&
         first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

void validate_returning(const Join& join, std::int64_t granularity) {
  const v1::Membership& group = join.returning();
  require_same_layout(group.layout_version(), kLayoutVersion);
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
      group.device_uuids(join.rank()) != join.device().uuid() || !can_launch)
    fail_invalid("the worker's account of its group contradicts itself");
}

ChunkOwners handed_back(const Worker& worker) {
  return ChunkOwners::handed_back_by(worker.rank(), worker.join.returning());
}

std::size_t count_handed_back(const Worker& worker, const v1::Layout& layout) {
  return kFirstChunkFd + count_chunks(with_nothing_kept(layout), handed_back(worker));
}

/// A change may have been committed after the record was last written.
v1::Record as_group_has_it(const v1::Record& saved, const v1::Membership& group) {
  v1::Record record = saved;
  v1::BufferSpec& spec = *record.mutable_spec();
  set_shape(spec, shape_of(group.spec()));
  spec.set_launch(group.spec().launch());
  spec.set_nodes(group.spec().nodes());
  spec.set_no_peer_access(group.spec().no_peer_access());
  spec.clear_arena_bytes();
  if (group.spec().has_arena_bytes()) spec.set_arena_bytes(group.spec().arena_bytes());
  *record.mutable_device_uuids() = group.device_uuids();
  record.set_absent_ranks(group.layout().absent_ranks());
  record.set_suspended(group.suspended());
  record.set_group_id(group.group_id());
  if (record.suspended() != saved.suspended() ||
      spec.SerializeAsString() != saved.spec().SerializeAsString())
    keep_operators_state(saved, record);
  return record;
}

}  // namespace

bool Recovery::load_records() {
  bool has_inherited = false;
  for (v1::Record& record : services_.records.load()) {
    const BufferPtr buffer = buffers_.add(std::move(record));
    has_inherited = has_inherited || buffer->is_in_use() || !buffer->record().from_config();
    if (!buffer->is_in_use()) buffer->become_idle(true);
  }
  return has_inherited;
}

void Recovery::offer_handback(Worker& worker) {
  validate_returning(worker.join, services_.platform.granularity());
  std::ignore = find_adoptable(worker);
  Claim claim{.uid = worker.caller.uid,
              .wanted = count_handed_back(worker, worker.join.returning().layout())};
  worker.handed_back = claim.handed_back.get_future();
  worker.token = services_.tokens.issue(std::move(claim));
  worker.offer.emplace().mutable_handback()->set_token(*worker.token);
}

BufferPtr Recovery::find_adoptable(const Worker& worker) const {
  services_.require_serving();
  const v1::Membership& membership = worker.join.returning();
  if (services_.events.has_ended(membership.group_id()))
    fail(ErrorCode::kAborted, "it was destroyed or given up while this worker was away");
  BufferPtr buffer = buffers_.find(worker.key);
  if (!buffer) return nullptr;
  const v1::Record& record = buffer->record();
  // The record is an earlier group's if the last daemon could not write this one's.
  if (buffer->is(ManagedBuffer::State::kAwaitingWorkers) &&
      record.group_id() != membership.group_id())
    fail(ErrorCode::kUnavailable, "another group's workers may still come back to it");
  if (buffer->is_changing()) fail(ErrorCode::kUnavailable, "it is being changed");
  const bool idle = !buffer->is_in_use();
  const bool has_moved = !std::ranges::equal(record.device_uuids(), membership.device_uuids());
  const bool is_unlike = has_moved || find_difference(record, worker.join.spec());
  if (idle && !record.persistent() && (record.owner_uid() != worker.caller.uid || is_unlike))
    return nullptr;
  require_use(services_.config, worker.caller, record);
  // An edit of the config was taken up before this worker came. It can wait until it has left.
  if (idle && record.from_config() && is_unlike) return nullptr;
  // The last change of members may not have been recorded.
  const bool may_move = record.spec().moe().elastic() && !record.persistent() &&
                        record.spec().world_size() == membership.spec().world_size();
  if ((has_moved && !may_move) || (!idle && record.group_id() != membership.group_id()))
    fail(ErrorCode::kConflict, "another group took its name while this worker was away");
  if (const WorkerGroup* group = buffer->group().get()) {
    const bool same = group->membership.revision() == membership.revision() &&
                      group->membership.launch() == membership.launch() &&
                      group->membership.spec().has_moe() == membership.spec().has_moe() &&
                      group->world_size() == membership.spec().world_size();
    if (!same || !includes(group->absent(), worker.rank()))
      fail(ErrorCode::kAborted, "its group has gone on without rank {}", number_of(worker.join));
  }
  return buffer;
}

void Recovery::adopt(Lock& lock, const std::shared_ptr<Worker>& worker) {
  throw_any_problem(*worker, worker->mapped.value_or(v1::AttachRequest::Mapped()).problem(),
                    "hand it back");
  std::vector<UniqueFd> fds;
  try {
    if (worker->handed_back.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
      fds = worker->handed_back.get();
  } catch (const std::future_error&) {  // NOLINT(bugprone-empty-catch): the token went unused
  }
  BufferPtr buffer = find_adoptable(*worker);
  const std::shared_ptr<Storage> storage = buffer && buffer->group() ? buffer->storage() : nullptr;
  const v1::Layout& layout = storage ? storage->layout() : worker->join.returning().layout();
  if (fds.size() != count_handed_back(*worker, layout) ||
      (storage && !is_same_file(fds[kPageFd], storage->page()->fd)))
    fail_invalid("rank {} did not hand back its group's memory", number_of(worker->join));
  if (storage) {
    storage->adopt(worker->rank(), handed_back(*worker), std::span(fds).subspan(kControlFd));
  } else {
    buffer = adopt_group(buffer, *worker, fds);
  }
  buffer->group()->attach(worker);
  worker->group = buffer->group();
  worker->ready = true;
  services_.changed.notify_all();
  buffer->follow_group(lock, true);
}

BufferPtr Recovery::adopt_group(BufferPtr buffer, const Worker& worker, std::span<UniqueFd> fds) {
  Platform& platform = services_.platform;
  const v1::Membership& membership = worker.join.returning();
  if (const BufferPtr stale = buffer ? nullptr : buffers_.find(worker.key)) stale->remove();
  if (!buffer) config_.apply_later(worker.key);
  v1::Record saved =
      buffer ? buffer->record() : buffers_.draft(worker.key, worker.caller.uid, membership.spec());
  // A replacement asks for what this worker asked for.
  if (!buffer) *saved.mutable_first_spec() = worker.join.spec();
  v1::Record record = as_group_has_it(saved, membership);
  const auto storage = std::make_shared<Storage>(
      platform, devices_of(platform, record), with_nothing_kept(membership.layout()),
      std::make_shared<Page>(std::move(fds[kPageFd]), std::move(fds[kDoorbellFd])));

  // What the last daemon allowed stands, even if the limits are lower now.
  const bool was_allowed = buffer && (buffer->is_in_use() || buffer->storage());
  const v1::Layout allowed = plan_layout(saved.spec(), saved.suspended(), platform.granularity());
  const std::int64_t allowed_bytes =
      with_padding(total_bytes(memory_use(allowed)), std::ssize(kRegions) * platform.granularity());
  services_.quotas.require_room(record.owner_uid(), storage->devices(),
                                storage->rank_bytes() - (was_allowed ? allowed_bytes : 0));
  for (const std::string& uuid : record.device_uuids()) {
    if (!uuid.empty() && (!was_allowed || std::ranges::count(saved.device_uuids(), uuid) == 0))
      require_device(services_.config, worker.caller.uid, uuid);
  }
  storage->adopt(worker.rank(), handed_back(worker), fds.subspan(kControlFd));

  if (!buffer) buffer = buffers_.add(saved);
  buffer->commit(std::move(record), {storage});
  buffer->set_group(std::make_shared<WorkerGroup>(worker.key, membership, storage->page()));
  if (const std::string& device = membership.device_uuids(0);
      worker.join.has_purpose() && !device.empty())
    buffers_.set_purpose(*buffer, worker.join.purpose(), device);
  return buffer;
}

}  // namespace commd::daemon
