#include "daemon/buffer/managed_buffer.h"

#include <spdlog/spdlog.h>

#include "daemon/buffer/placement.h"
#include "daemon/spec/sizing.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/names.h"
#include "proto/convert.h"

namespace commd::daemon {

void pin(Services& services, Worker& worker, uid_t owner, std::int64_t bytes) {
  const std::array device{services.platform.find_device(worker.join.device().uuid())};
  worker.pinned_uid = owner;
  worker.pinned = services.quotas.charge(owner, device, bytes, true);
}

std::int64_t lasting_bytes(const v1::Layout& layout) {
  return layout.control_bytes() + size_bytes(layout.arena());
}

ManagedBuffer::ManagedBuffer(Services& services, v1::Record record)
    : services_(services), key_(Key::from(record.key())), record_(std::move(record)) {
  // Workers that come later than this may still find the name free.
  constexpr std::chrono::seconds kReturnTimeout{2};
  if (is(State::kAwaitingWorkers)) expires_ = Clock::now() + kReturnTimeout;
}

ManagedBuffer::State ManagedBuffer::state() const {
  if (is_removed_) return State::kRemoved;
  if (!group_) return record_.group_id() == 0 ? State::kIdle : State::kAwaitingWorkers;
  if (group_->is_running()) return State::kRunning;
  return group_->has_started() ? State::kMapping : State::kForming;
}

v1::Buffer ManagedBuffer::describe() const {
  v1::Buffer buffer;
  *buffer.mutable_key() = record_.key();
  *buffer.mutable_spec() = record_.spec();
  if (record_.has_purpose()) *buffer.mutable_purpose() = record_.purpose();
  buffer.set_alias(record_.alias());
  buffer.set_persistent(record_.persistent());
  buffer.set_owner_uid(record_.owner_uid());
  buffer.set_suspended(record_.suspended());
  buffer.set_state(record_.suspended() ? v1::BUFFER_STATE_SUSPENDED : v1::BUFFER_STATE_IDLE);
  if (is(State::kAwaitingWorkers)) buffer.set_state(v1::BUFFER_STATE_RECOVERING);
  if (storage_) {
    *buffer.mutable_memory() = memory_use(storage_->layout());
    buffer.set_total_bytes(storage_->all_bytes());
  }
  for (int index = 0; index < record_.spec().world_size(); ++index) {
    v1::Rank* rank = buffer.add_ranks();
    rank->set_rank(index);
    if (index < record_.device_uuids_size()) rank->set_device_uuid(record_.device_uuids(index));
  }
  if (group_) group_->describe(buffer);
  if (!path_) return buffer;
  path_->describe(buffer);
  if (record_.spec().all_reduce().multicast())
    buffer.set_multicast_obstacle(path_->multicast_obstacle());
  return buffer;
}

v1::Dump ManagedBuffer::dump(const std::string& ending, int most) const {
  v1::Dump dump;
  *dump.mutable_buffer() = describe();
  const RankSet ranks =
      first_ranks(group_->world_size()) & ~group_->membership.layout().absent_ranks();
  group_->timings().add_trails(dump, ranks, group_->first_rank(), most);
  dump.set_ending(ending);
  return dump;
}

void ManagedBuffer::await_turn(Lock& lock, const Cancelled& cancelled, bool is_urgent) {
  urgent_requests_ += is_urgent ? 1 : 0;
  while (is_changing_ && !cancelled()) services_.wait(lock);
  urgent_requests_ -= is_urgent ? 1 : 0;
  require_wanted(cancelled);
}

std::int64_t ManagedBuffer::growth_bytes(const v1::Layout& layout) const {
  const std::int64_t bytes = storage_ ? storage_->rank_bytes() : 0;
  return std::max<std::int64_t>(total_bytes(memory_use(layout)) - bytes, 0);
}

std::vector<int> ManagedBuffer::of_new_ranks(std::vector<int> devices) const {
  for (int rank = 0; int& device : devices) {
    if (!storage_ || !includes(record_.absent_ranks(), rank++)) device = kNoDevice;
  }
  return devices;
}

void ManagedBuffer::require_room(const v1::Record& next, const v1::Layout& layout) const {
  const uid_t owner = record_.owner_uid();
  const int world_size = next.spec().world_size();
  const std::vector<int> devices = devices_of(services_.platform, next);
  services_.quotas.require_room(owner, devices, growth_bytes(layout));
  services_.quotas.require_room(owner, of_new_ranks(devices), total_bytes(memory_use(layout)));
  services_.descriptors.require(
      owner, count_descriptors(layout, world_size) -
                 (storage_ ? count_descriptors(storage_->layout(), world_size) : 0));
}

ManagedBuffer::Reservation ManagedBuffer::reserve(Lock* lock, const v1::Record& next,
                                                  const v1::Layout& layout, RankSet renewed) {
  require_room(next, layout);
  const uid_t owner = record_.owner_uid();
  const std::vector<int> devices = devices_of(services_.platform, next);
  Reservation memory{.charges = {services_.quotas.charge(owner, devices, growth_bytes(layout)),
                                 services_.quotas.charge(owner, of_new_ranks(devices),
                                                         total_bytes(memory_use(layout)))}};
  const auto allocate = [&, current = storage_] {
    return current ? current->changed(devices, layout, renewed)
                   : Storage::create(services_.platform, devices, layout);
  };
  const std::shared_ptr<WorkerGroup> group = group_;
  memory.storage = lock != nullptr ? unlocked(*lock, allocate) : allocate();
  if (lock != nullptr) require_unchanged(group.get());
  return memory;
}

ManagedBuffer::Reservation ManagedBuffer::reserve_all(Lock* lock, const v1::Record& next,
                                                      const v1::Layout& earlier) {
  v1::Layout layout = with_nothing_kept(
      plan_layout(next.spec(), next.suspended(), services_.platform.granularity(), earlier));
  layout.set_absent_ranks(next.absent_ranks());
  return reserve(lock, next, layout);
}

void ManagedBuffer::require_unchanged(const WorkerGroup* group) const {
  services_.require_serving();
  if (is_removed_ || (group != nullptr && group->has_ended()))
    fail(ErrorCode::kAborted, "it ended during the change");
}

void ManagedBuffer::commit(v1::Record record, Reservation memory) {
  record_ = std::move(record);
  storage_ = std::move(memory.storage);
  const uid_t owner = record_.owner_uid();
  charge_ = storage_ ? services_.quotas.charge(owner, storage_->devices(), storage_->rank_bytes())
                     : nullptr;
  descriptors_ = services_.descriptors.hold(
      owner, storage_ ? count_descriptors(storage_->layout(), record_.spec().world_size()) : 0);
  pin_masked(record_.absent_ranks());
  // Until its ranks have devices, there is nothing for the next daemon to take over.
  if (!is_removed_ && record_.device_uuids_size() > 0)
    services_.records.save_when_possible(record_);
}

void ManagedBuffer::pin_masked(RankSet ranks) {
  for (int rank = 0; group_ && rank < group_->world_size(); ++rank) {
    const std::shared_ptr<Worker>& worker = group_->masked(rank);
    if (includes(ranks, rank) && worker && !worker->pinned)
      pin(services_, *worker, record_.owner_uid(), lasting_bytes(group_->membership.layout()));
  }
}

void ManagedBuffer::set_group(std::shared_ptr<WorkerGroup> group) {
  group_ = std::move(group);
  if (group_->has_started()) path_ = DataPath::make(services_, key_, group_->membership);
}

void ManagedBuffer::start_group(Lock& lock, v1::Record record, Reservation memory,
                                v1::Membership membership, GpuShare share) {
  const std::shared_ptr<WorkerGroup> group = group_;
  std::shared_ptr<DataPath> path = DataPath::make(services_, key_, membership);
  const DataPath::Loaded loaded =
      path->load(lock, memory.storage, membership, share, !record.suspended());
  require_unchanged(group.get());

  Clock::time_point deadline = Clock::time_point::max();
  for (const auto& worker : group->workers()) {
    if (worker) deadline = std::min(deadline, worker->deadline());
  }
  record.set_group_id(membership.group_id());
  commit(std::move(record), std::move(memory));
  group->start(std::move(membership), storage_->page());
  path_ = std::move(path);
  path_->start(loaded, group->membership, group->joins().front().join_token(), deadline);
}

void ManagedBuffer::follow_group(Lock& lock, bool lost) {
  group_->look_for_absent();
  follow_mask();
  if (group_->attached() == 0 && group_->absent() == 0) {
    return end_group(key_.with_context({ErrorCode::kAborted, "its last rank has gone"}),
                     lost ? "its last worker was lost" : "its last worker closed it", lost);
  }
  if (!path_->is_started() && !is_changing_) {
    if (is_relayed(record_.spec())) {
      group_->abort(FaultKind::kDaemonLost);  // Its communicators went with the last daemon.
    } else if (group_->state() == v1::BUFFER_STATE_READY) {
      restart_data_path(lock);
    }
  }
  publish();
}

void ManagedBuffer::restart_data_path(Lock& lock) {
  const std::shared_ptr<WorkerGroup> group = group_;
  const std::shared_ptr<DataPath> path = path_;
  const auto turn = take_turn();
  try {
    // The slots were the last daemon's alone, and hold nothing between operations.
    v1::Layout layout = storage_->layout();
    for (const Region region : {Region::kStaging, Region::kArena})
      region_of(layout, region).set_kept(region_of(layout, region).chunk_bytes_size());
    // Nobody has handed back the memory of ranks that were masked.
    layout.set_absent_ranks(first_ranks(group->world_size()) & ~group->enrolled());
    v1::Record record = record_;
    record.set_absent_ranks(layout.absent_ranks());
    const GpuShare share =
        choose_launch(services_.platform, record, v1::LAUNCH_DAEMON, group->joins()).share;
    Reservation memory = reserve(&lock, record, layout);
    const DataPath::Loaded loaded =
        path->load(lock, memory.storage, v1::Membership(group->membership), share, true);
    require_unchanged(group.get());
    commit(std::move(record), std::move(memory));
    path->start(loaded, group->membership, "", {});
  } catch (const Error& error) {
    if (group->has_ended()) return;
    spdlog::error("{}: {}", key_.label(), error.what());
    group->abort(FaultKind::kLaunchFailed);
  }
}

void ManagedBuffer::follow_mask() {
  // A change was planned for the members that it found, and so goes first.
  if (is_changing_ || !is(State::kRunning)) return;
  const RankSet gone = group_->follow_mask();
  if (gone == 0) return;
  services_.executor.wake();
  pin_masked(record_.absent_ranks());
  spdlog::warn("{}: goes on without {}; its members, version {}, are {}", key_.label(),
               name_ranks(gone), group_->page().status.rank_mask().version(),
               name_ranks(group_->enrolled()));
  services_.changed.notify_all();
}

void ManagedBuffer::end_group(const Error& error, const std::string& ending, bool lost) {
  const BufferPtr self = shared_from_this();
  const bool was_used = has_started();
  if (was_used) {
    note_fault();
    services_.events.remember(dump(ending), record_.group_id());
  }
  for (const auto& worker : group_->workers()) {
    if (worker) services_.relays.withdraw_token(worker->join.join_token(), worker->caller.uid);
  }
  pin_masked(first_ranks(kMaxRanks));
  std::exchange(group_, nullptr)->end(error);
  if (path_) std::exchange(path_, nullptr)->stop();
  services_.changed.notify_all();
  if (was_used) {
    become_idle(lost);
  } else {
    record_.persistent() ? publish() : remove();
  }
  services_.on_unused(key_);
}

void ManagedBuffer::become_idle(bool lost) {
  v1::Record record = record_;
  if (!record.persistent() && (!lost || services_.config.grace.count() == 0)) {
    spdlog::info("{}: freed", key_.label());
    return remove();
  }
  record.set_group_id(0);
  if (record.persistent()) record.clear_absent_ranks();
  if (record.has_without_workers()) {
    *record.mutable_spec() = record.without_workers().spec();
    record.set_suspended(record.without_workers().suspended());
    record.clear_without_workers();
  }
  expires_.reset();
  if (!record.persistent()) {
    expires_ = Clock::now() + services_.config.grace;
    record.set_suspended(false);
  }
  // A lost worker may still write to the old memory, so the next group gets new. That is allocated
  // under the lock, or another buffer could take the room.
  commit(record, {});
  try {
    commit(record, reserve_all(nullptr, record));
  } catch (const Error& error) {
    spdlog::warn("{}: {}; the next join will try again", key_.label(), error.what());
  }
  publish();
}

bool ManagedBuffer::tick(Lock& lock) {
  if (is(State::kRunning) && group_->has_news()) follow_group(lock, true);
  if (group_) return is(State::kRunning) && group_->progress().is_moving();
  if (is_removed_ || is_changing_ || !expires_ || Clock::now() < *expires_) return false;
  become_idle(is(State::kAwaitingWorkers));
  services_.on_unused(key_);
  return false;
}

void ManagedBuffer::destroy(const std::string& ending) {
  // First, or a failure would let the next daemon bring it back.
  if (record_.persistent()) services_.records.remove(key_);
  if (has_started()) {
    group_->abort(FaultKind::kDestroyed);
    services_.events.remember(dump(ending), record_.group_id());
    pin_masked(first_ranks(kMaxRanks));
    v1::AttachResponse step;
    step.mutable_destroyed();
    for (const auto& worker : group_->workers()) {
      if (!worker || !worker->ready) continue;
      pin(services_, *worker, record_.owner_uid(), storage_->rank_bytes());
      worker->outbox.push(step);
    }
  } else if (is(State::kAwaitingWorkers)) {
    services_.events.remember({}, record_.group_id());
  }
  spdlog::info("{}: {}{}", key_.label(), ending, group_ ? ", by force" : "");
  if (group_) {
    group_->end(
        key_.with_context({ErrorCode::kAborted, "it was destroyed while its ranks were joining"}));
  }
  remove();
}

void ManagedBuffer::remove() {
  const BufferPtr self = shared_from_this();
  services_.events.publish(describe(), true);
  is_removed_ = true;
  if (path_) std::exchange(path_, nullptr)->stop();
  group_.reset();
  release_memory();
  services_.records.remove_when_possible(key_);
  services_.on_removed(key_);
  services_.changed.notify_all();
}

void ManagedBuffer::shut_down() {
  if (path_) path_->stop();
  if (!group_) return;
  // A group that is still forming will not come back.
  if (!group_->is_running() && !record_.persistent()) services_.records.remove_when_possible(key_);
  group_->end(key_.with_context({ErrorCode::kUnavailable, "the daemon is stopping"}));
}

void ManagedBuffer::publish() {
  if (is_removed_) return;
  note_fault();
  if (has_started()) store_sys(group_->page().waiting, group_->waiting());
  const v1::Buffer buffer = describe();
  v1::Buffer steady = buffer;
  for (v1::Rank& rank : *steady.mutable_ranks()) {
    rank.clear_operation();
    rank.clear_input_bytes();
    rank.clear_delay_ns();
    rank.clear_expert_tokens();
    rank.clear_dropped_choices();
  }
  if (steady.has_relay()) steady.mutable_relay()->clear_sent_bytes();
  const std::string bytes = steady.SerializeAsString();
  if (std::exchange(published_, bytes) != bytes) services_.events.publish(buffer, false);
}

void ManagedBuffer::note_fault() {
  if (!has_started() || group_->fault_noted) return;
  const StatusPage& status = group_->page().status;
  const std::optional<Error> fault = read_fault(status, key_.name);
  if (!fault) return;
  group_->fault_noted = true;
  v1::AttachResponse step;
  step.mutable_failed();
  for (const auto& worker : group_->workers()) {
    if (worker) worker->outbox.push(step);
  }
  services_.events.count_fault(fault_kind(status));
  spdlog::warn("namespace \"{}\", {}", key_.name_space, fault->what());
}

}  // namespace commd::daemon
