// Keeping the registry's buffers and limits as the config file has them.
#include <google/protobuf/util/message_differencer.h>
#include <spdlog/spdlog.h>

#include "daemon/registry/registry.h"
#include "kernels/base/fail.h"

namespace commd::daemon {
namespace {

/// An operator's later changes do not count, so they last until the file's own entry changes.
bool was_made_as(const v1::Record& record, const StartupBuffer& wanted) {
  const auto& devices = wanted.request.device_uuids();
  return record.persistent() && record.owner_uid() == wanted.owner &&
         google::protobuf::util::MessageDifferencer::Equals(record.first_spec(),
                                                            wanted.request.spec()) &&
         (devices.empty() || std::ranges::equal(devices, record.device_uuids()));
}

std::string topic_of(const Key& key) { return "the config's " + key.label(); }

}  // namespace

void Registry::reconfigure(const Config& config) {
  const Lock lock(mutex_);
  for (const auto& [key, buffer] : config_.buffers) note_problem(topic_of(key), "");
  config_.limits = config.limits;
  config_.users = config.users;
  config_.admin_uids = config.admin_uids;
  config_.grace = config.grace;
  config_.buffers = config.buffers;
  follow_config(false);
}

void Registry::follow_config(bool must_succeed) {
  unapplied_.clear();
  // What goes makes room for what comes.
  std::vector<Key> keys;
  for (const auto& [key, entry] : entries_) {
    if (entry->record.from_config() && !config_.buffers.contains(key)) keys.push_back(key);
  }
  for (const auto& [key, buffer] : config_.buffers) keys.push_back(key);
  // So does what shrinks, wherever it comes in the file.
  for (std::size_t failed = keys.size() + 1, before = failed + 1; failed > 0 && failed < before;) {
    unapplied_.insert(keys.begin(), keys.end());
    for (const Key& key : keys) apply_config(key);
    before = std::exchange(failed, std::ranges::count_if(keys, [&](const Key& key) {
                             return problems_.contains(topic_of(key));
                           }));
  }
  for (const Key& key : keys) {
    if (!unapplied_.contains(key)) continue;
    if (const EntryPtr entry = find(key); entry && entry->is_in_use())
      spdlog::info("{}: it will be as the config has it once its workers leave", key.label());
    if (must_succeed && !find(key))
      fail(ErrorCode::kUnavailable, "{}", problems_.at(topic_of(key)));
  }
}

void Registry::apply_config(const Key& key) {
  if (!unapplied_.contains(key)) return;
  const EntryPtr entry = find(key);
  const auto wanted = config_.buffers.find(key);
  const bool is_wanted = wanted != config_.buffers.end();
  const bool differs = is_wanted ? !entry || !was_made_as(entry->record, wanted->second)
                                 : entry && entry->record.from_config();
  if (differs && entry && entry->is_in_use()) return;
  unapplied_.erase(key);
  try {
    if (differs && is_wanted) make_as_configured(wanted->second, entry);
    if (differs && !is_wanted) {
      spdlog::info("{}: destroyed, since the config no longer has it", key.label());
      remove(*entry);
    }
    note_problem(topic_of(key), "");
  } catch (const Error& error) {
    const bool stays = find(key) != nullptr;
    note_problem(topic_of(key), fmt::format("{}: {}{}", topic_of(key), error.what(),
                                            stays ? "; the one from before stays" : ""));
    // Each try would free the memory of the one that stays.
    if (!stays) unapplied_.insert(key);
  }
}

/// `old` has the name and no workers, or is null.
void Registry::make_as_configured(const StartupBuffer& wanted, const EntryPtr& old) {
  const Caller owner{wanted.owner, getpid()};
  if (!old || !old->record.persistent()) {
    if (old) remove(*old);
    create_entry(owner, wanted.request, true);
    return;
  }
  set_storage(*old, nullptr);
  entries_.erase(old->key);
  try {
    create_entry(owner, wanted.request, old->record.from_config());
    old->removed = true;
  } catch (const Error&) {
    entries_.emplace(old->key, old);
    become_idle(*old, false);
    throw;
  }
}

}  // namespace commd::daemon
