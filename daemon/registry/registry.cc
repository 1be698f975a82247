// Creating and destroying the registry's buffers, and their memory.
#include "daemon/registry/registry.h"

#include <spdlog/spdlog.h>

#include "daemon/spec/sizing.h"
#include "kernels/base/fail.h"
#include "kernels/core/names.h"
#include "proto/convert.h"

namespace commd::daemon {

Registry::Registry(Platform& platform, Config config, Tokens& tokens, Records records,
                   bool may_have_orphans)
    : platform_(platform),
      config_(std::move(config)),
      tokens_(tokens),
      records_(std::move(records)),
      executor_(platform, config_.linger),
      relays_(platform, config_, executor_),
      quotas_(platform, config_),
      feed_(config_),
      has_inherited_(may_have_orphans) {
  restore();
}

v1::Buffer Registry::create(Caller caller, const v1::CreateBufferRequest& request,
                            const Cancelled& cancelled) {
  const Key key = Key::from(request.key());
  const Lock lock(mutex_);
  try {
    require_serving();
    require_wanted(cancelled);
    validate(request);
    if (const EntryPtr entry = find(key)) {
      require_use(config_, caller, entry->record);
      if (auto difference = find_difference(entry->record, request.spec()))
        throw Error(*difference);
      if (!entry->record.persistent())
        fail(ErrorCode::kConflict, "workers have already created it");
      if (!request.device_uuids().empty() &&
          !std::ranges::equal(request.device_uuids(), entry->record.device_uuids())) {
        fail(ErrorCode::kMismatch, "it exists on other devices");
      }
      return entry->describe();
    }
    return create_entry(caller, request, false)->describe();
  } catch (const Error& error) {
    throw key.with_context(error);
  }
}

Registry::EntryPtr Registry::create_entry(Caller caller, const v1::CreateBufferRequest& request,
                                          bool from_config) {
  const Key key = Key::from(request.key());
  EntryPtr entry = draft(key, caller.uid, request.spec());
  entry->record.set_persistent(true);
  entry->record.set_from_config(from_config);
  place_ranks(*entry, request);
  static_cast<void>(choose_path(entry->record));
  allocate(*entry);
  // The file would make its own again.
  from_config ? try_save(*entry) : records_.save(entry->record);
  entries_.emplace(key, entry);
  spdlog::info("{}: {} created it for {}", key.label(), caller.label(), summarise(request.spec()));
  publish(*entry);
  return entry;
}

bool Registry::destroy(Caller caller, const Key& key, bool force, const Cancelled& cancelled) {
  const Lock lock(mutex_);
  require_serving();
  require_wanted(cancelled);
  std::erase_if(refusals_, [&](const auto& item) {
    return std::get<uid_t>(item.first) == caller.uid && std::get<Key>(item.first) == key;
  });
  const EntryPtr entry = find(key);
  if (!entry || !may_use(config_, caller, entry->record)) return false;
  const std::shared_ptr<WorkerGroup> group = entry->group;
  if (!force && entry->is_in_use()) {
    fail(ErrorCode::kConflict, "{} is in use by {}; stop them, or force it to fail them",
         key.label(),
         group ? name_ranks(group->attached() | group->absent(), group->first_rank())
               : "workers of the last daemon");
  }
  // Or the next daemon would bring it back.
  if (entry->record.persistent()) records_.remove(key);
  const std::string ending = "destroyed by " + caller.label();
  if (entry->has_group()) {
    group->abort(FaultKind::kDestroyed);
    remember({entry->dump(ending), entry->record.group_id()});
    pin_masked(*entry, first_ranks(kMaxRanks));
    v1::AttachResponse step;
    step.mutable_destroyed();
    for (const auto& worker : group->workers()) {
      if (!worker || !worker->ready) continue;
      pin(*worker, entry->record.owner_uid(), entry->storage->rank_bytes());
      worker->outbox.push(step);
    }
  } else if (entry->awaits_return()) {
    remember({{}, entry->record.group_id()});
  }
  if (group) {
    group->end(
        key.with_context({ErrorCode::kAborted, "it was destroyed while its ranks were joining"}));
  }
  remove(*entry);
  spdlog::info("{}: {}{}", key.label(), ending, group ? ", by force" : "");
  return true;
}

void Registry::shut_down() {
  const Lock lock(mutex_);
  stopping_ = true;
  for (const auto& [key, entry] : entries_) {
    entry->stop_serving();
    if (!entry->group) continue;
    // A group that is still forming will not come back.
    if (!entry->group->is_running() && !entry->record.persistent())
      records_.remove_when_possible(key);
    entry->group->end(key.with_context({ErrorCode::kUnavailable, "the daemon is stopping"}));
  }
  changed_.notify_all();
}

void Registry::require_serving() const {
  if (stopping_) fail(ErrorCode::kUnavailable, "the daemon is stopping");
}

void Registry::require_wanted(const Cancelled& cancelled) {
  if (cancelled && cancelled()) fail(ErrorCode::kAborted, "its caller has given up");
}

Registry::EntryPtr Registry::find(const Key& key) const {
  const auto found = entries_.find(key);
  return found == entries_.end() ? nullptr : found->second;
}

Registry::EntryPtr Registry::find_visible(Caller caller, const Key& key) const {
  EntryPtr entry = find(key);
  if (!entry || !may_use(config_, caller, entry->record)) {
    fail(ErrorCode::kNotFound, "{} does not exist", key.label());
  }
  return entry;
}

/// An entry that is not in the registry yet.
Registry::EntryPtr Registry::draft(const Key& key, uid_t owner, const v1::BufferSpec& spec) const {
  if (std::ssize(entries_) >= config_.limits.buffers) {
    fail(ErrorCode::kOutOfMemory,
         "the daemon has {} buffers, and its limit is {}; destroy one, or raise limits.buffers",
         entries_.size(), config_.limits.buffers);
  }
  const auto is_owners = [&](const auto& item) { return item.second->record.owner_uid() == owner; };
  const std::int64_t share = share_of(config_.limits.buffers);
  if (std::ssize(entries_) >= share && !config_.admin_uids.contains(owner) &&
      std::ranges::count_if(entries_, is_owners) >= share) {
    fail(ErrorCode::kOutOfMemory,
         "uid {} has {} buffers, which is one user's share; destroy one, or raise limits.buffers",
         owner, share);
  }
  v1::Record record;
  *record.mutable_key() = key.to_proto();
  *record.mutable_spec() = spec;
  record.mutable_spec()->DiscardUnknownFields();
  *record.mutable_first_spec() = record.spec();
  record.set_owner_uid(owner);
  return std::make_shared<Entry>(Entry{key, std::move(record)});
}

std::vector<int> Registry::devices_of(const v1::Record& record) const {
  std::vector<int> devices;
  for (int rank = 0; const std::string& uuid : record.device_uuids())
    devices.push_back(includes(record.absent_ranks(), rank++) ? kNoDevice
                                                              : platform_.find_device(uuid));
  return devices;
}

/// By default rank r gets the owner's r-th device, or all share its only one.
void Registry::place_ranks(Entry& entry, const v1::CreateBufferRequest& request) const {
  v1::Record& record = entry.record;
  *record.mutable_device_uuids() = request.device_uuids();
  for (const std::string& uuid : request.device_uuids())
    require_device(config_, record.owner_uid(), uuid);
  if (!request.device_uuids().empty()) return;

  std::vector<std::string> own;
  for (const v1::Device& device : platform_.devices()) {
    if (may_use_device(config_, record.owner_uid(), device.uuid())) own.push_back(device.uuid());
  }
  if (own.empty()) require_device(config_, record.owner_uid(), platform_.devices().front().uuid());
  const int world_size = record.spec().world_size();
  if (own.size() > 1 && std::ssize(own) < world_size) {
    fail_invalid("there are {} devices for {} ranks; name one for each", own.size(), world_size);
  }
  for (int rank = 0; rank < world_size; ++rank) record.add_device_uuids(own.at(rank % own.size()));
}

/// Gives an entry with no storage new memory, as its record says.
void Registry::allocate(Entry& entry) {
  const v1::Record& record = entry.record;
  v1::Layout layout = plan_layout(record.spec(), record.suspended(), platform_.granularity());
  layout.set_absent_ranks(record.absent_ranks());
  std::vector<int> devices = devices_of(record);
  quotas_.require_room(record.owner_uid(), devices, total_bytes(memory_use(layout)));
  descriptors_.require(record.owner_uid(), count_descriptors(layout, record.spec().world_size()));
  set_storage(entry, Storage::create(platform_, std::move(devices), layout));
}

void Registry::set_storage(Entry& entry, std::shared_ptr<Storage> storage) {
  entry.charge =
      storage ? quotas_.charge(entry.record.owner_uid(), storage->devices(), storage->rank_bytes())
              : nullptr;
  entry.descriptors = descriptors_.hold(
      entry.record.owner_uid(),
      storage ? count_descriptors(storage->layout(), entry.record.spec().world_size()) : 0);
  entry.storage = std::move(storage);
  pin_masked(entry, entry.record.absent_ranks());
}

void Registry::pin(Worker& worker, uid_t owner, std::int64_t bytes) {
  const std::array device{platform_.find_device(worker.join.device().uuid())};
  worker.pinned_uid = owner;
  worker.pinned = quotas_.charge(owner, device, bytes, true);
}

std::int64_t Registry::lasting_bytes(const v1::Layout& layout) {
  return layout.control_bytes() + size_bytes(layout.arena());
}

/// For a buffer with workers, who can tell the next daemon all but who owns it and for how long.
void Registry::try_save(const Entry& entry) {
  records_.save_when_possible(entry.record);
  note_problem("records", records_.problem());
}

void Registry::remove(Entry& entry) {
  const EntryPtr held = find(entry.key);
  feed_.publish(entry.describe(), true);
  entry.removed = true;
  entry.stop_serving();
  entry.group.reset();
  set_storage(entry, nullptr);
  records_.remove_when_possible(entry.key);
  entries_.erase(entry.key);
  changed_.notify_all();
}

std::vector<v1::Device> Registry::describe_devices(const v1::Record& record) const {
  std::vector<v1::Device> devices;
  for (const int device : devices_of(record))
    devices.push_back(device == kNoDevice ? v1::Device() : platform_.devices().at(device));
  return devices;
}

LaunchChoice Registry::choose_for(const v1::Record& record, v1::Launch launch,
                                  std::span<const Join> joins) const {
  const std::vector<v1::Device> devices = describe_devices(record);
  return choose_launch(platform_.backend(), launch, joins, devices,
                       {platform_.devices().size() < devices.size(),
                        record.spec().moe().shared_arenas(), is_relayed(record.spec())});
}

}  // namespace commd::daemon
