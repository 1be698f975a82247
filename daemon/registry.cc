// Buffers as operators see them. How workers come and go is in registry_join.cc.
#include "daemon/registry.h"

#include <spdlog/spdlog.h>

#include "kernels/core/fail.h"
#include "kernels/core/text.h"
#include "proto/convert.h"

namespace commd::daemon {

v1::Buffer Registry::create(const v1::CreateBufferRequest& request) {
  const Key key = Key::from(request.key());
  const Lock lock(mutex_);
  try {
    validate(request.spec());
    std::vector<int> devices = place_ranks(platform_, request);
    if (const auto found = entries_.find(key); found != entries_.end()) {
      const Entry& entry = found->second;
      require_same_spec(entry.spec, request.spec());
      if (entry.devices.empty()) fail(ErrorCode::kConflict, "workers have already created it");
      if (entry.devices != devices) fail(ErrorCode::kMismatch, "it exists on other devices");
      return describe(key, entry);
    }
    auto storage = std::make_shared<const Storage>(platform_, request.spec(), devices);
    spdlog::info("{}: created for {}", key.label(), summarise(request.spec()));
    return describe(key, entries_[key] = {request.spec(), std::move(devices), std::move(storage)});
  } catch (const Error& error) {
    throw key.blame(error);
  }
}

v1::Buffer Registry::get(const Key& key) {
  const Lock lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) fail(ErrorCode::kNotFound, "{} does not exist", key.label());
  return describe(key, found->second);
}

std::vector<v1::Buffer> Registry::list(const std::string& name_space) {
  const Lock lock(mutex_);
  std::vector<v1::Buffer> buffers;
  for (const auto& [key, entry] : entries_) {
    if (name_space.empty() || key.name_space == name_space) buffers.push_back(describe(key, entry));
  }
  return buffers;
}

bool Registry::destroy(const Key& key, bool force) {
  const Lock lock(mutex_);
  refusals_.erase(key);
  const auto found = entries_.find(key);
  if (found == entries_.end()) return false;
  if (const std::shared_ptr<Session> session = found->second.session) {
    if (!force) {
      fail(ErrorCode::kConflict, "{} is in use by {}; stop them, or force it to fail them",
           key.label(), name_ranks(session->attached()));
    }
    session->abort(FaultKind::kDestroyed);
    session->end(key.blame({ErrorCode::kAborted, "it was destroyed while its ranks were joining"}));
    changed_.notify_all();
  }
  entries_.erase(found);
  spdlog::info("{}: destroyed", key.label());
  return true;
}

void Registry::shut_down() {
  const Lock lock(mutex_);
  stopping_ = true;
  for (const auto& [key, entry] : std::exchange(entries_, {})) {
    if (!entry.session) continue;
    if (entry.session->choice().launch == v1::LAUNCH_DAEMON)
      entry.session->abort(FaultKind::kDaemonLost);
    entry.session->end(key.blame({ErrorCode::kUnavailable, "the daemon is stopping"}));
  }
  changed_.notify_all();
}

void Registry::end_session(const Key& key, const Error& verdict) {
  Entry& entry = entries_.at(key);
  const std::shared_ptr<Session> session = std::move(entry.session);  // It may own `key`.
  const bool used = session->storage() != nullptr;
  session->end(verdict);
  changed_.notify_all();
  if (entry.devices.empty()) {
    entries_.erase(key);
    if (used) spdlog::info("{}: freed", key.label());
    return;
  }
  if (!used) return;
  // A lost worker may still write to the old memory, so the next group gets new.
  try {
    entry.storage.reset();
    entry.storage = std::make_shared<const Storage>(platform_, entry.spec, entry.devices);
  } catch (const Error& error) {
    spdlog::warn("{}: {}; the next join will try again", key.label(), error.what());
  }
}

v1::Buffer Registry::describe(const Key& key, const Entry& entry) const {
  v1::Buffer buffer;
  *buffer.mutable_key() = key.to_proto();
  *buffer.mutable_spec() = entry.spec;
  buffer.set_state(v1::BUFFER_STATE_IDLE);
  buffer.set_persistent(!entry.devices.empty());
  if (entry.storage) *buffer.mutable_memory() = entry.storage->sizes().memory_use();
  for (int index = 0; index < entry.spec.world_size(); ++index) {
    v1::Rank* rank = buffer.add_ranks();
    rank->set_rank(index);
    if (buffer.persistent())
      rank->set_device_uuid(platform_.devices().at(entry.devices.at(index)).uuid());
  }
  if (entry.session) entry.session->describe(buffer);
  return buffer;
}

}  // namespace commd::daemon
