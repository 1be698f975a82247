#include "daemon/registry/config_sync.h"

#include <google/protobuf/util/message_differencer.h>
#include <spdlog/spdlog.h>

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

ConfigSync::ConfigSync(Services& services, BufferTable& buffers)
    : services_(services), buffers_(buffers) {
  services_.on_unused = [this](const Key& key) { apply(key); };
}

void ConfigSync::reload(const Config& config) {
  Config& own = services_.config;
  for (const auto& [key, buffer] : own.buffers) services_.problems.note(topic_of(key), "");
  own.limits = config.limits;
  own.users = config.users;
  own.admin_uids = config.admin_uids;
  own.grace = config.grace;
  own.buffers = config.buffers;
  apply_all(false);
}

void ConfigSync::apply_all(bool must_succeed) {
  const auto& wanted = services_.config.buffers;
  const auto& problems = services_.problems.by_topic();
  // What goes makes room for what comes.
  std::vector<Key> keys;
  for (const BufferPtr& buffer : buffers_.all()) {
    if (buffer->record().from_config() && !wanted.contains(buffer->key()))
      keys.push_back(buffer->key());
  }
  for (const auto& [key, buffer] : wanted) keys.push_back(key);
  // So does what shrinks, wherever it comes in the file.
  for (std::size_t failed = keys.size() + 1, before = failed + 1; failed > 0 && failed < before;) {
    unapplied_ = {keys.begin(), keys.end()};
    for (const Key& key : keys) apply(key);
    before = std::exchange(failed, std::ranges::count_if(keys, [&](const Key& key) {
                             return problems.contains(topic_of(key));
                           }));
  }
  for (const Key& key : unapplied_) {
    if (buffers_.find(key)) {
      spdlog::info("{}: it will be as the config has it once its workers leave", key.label());
    } else if (must_succeed) {
      fail(ErrorCode::kUnavailable, "{}", problems.at(topic_of(key)));
    }
  }
}

void ConfigSync::retry() {
  for (const Key& key : std::set(unapplied_)) apply(key);
}

void ConfigSync::apply_later(const Key& key) {
  if (services_.config.buffers.contains(key)) unapplied_.insert(key);
}

void ConfigSync::apply(const Key& key) {
  if (!unapplied_.contains(key)) return;
  const BufferPtr old = buffers_.find(key);
  const auto wanted = services_.config.buffers.find(key);
  const bool is_wanted = wanted != services_.config.buffers.end();
  const bool differs = is_wanted ? !old || !was_made_as(old->record(), wanted->second)
                                 : old && old->record().from_config();
  if (differs && old && (old->is_in_use() || old->is_changing())) return;
  unapplied_.erase(key);
  try {
    if (differs && !is_wanted) {
      old->destroy("destroyed, since the config no longer has it");
    } else if (differs && old && old->record().persistent()) {
      buffers_.replace(old, {wanted->second.owner, getpid()}, wanted->second.request);
    } else if (differs) {
      if (old) old->remove();
      buffers_.create(nullptr, {wanted->second.owner, getpid()}, wanted->second.request, true);
    }
    services_.problems.note(topic_of(key), "");
  } catch (const Error& error) {
    const bool stays = buffers_.find(key) != nullptr;
    services_.problems.note(topic_of(key), fmt::format("{}: {}{}", topic_of(key), error.what(),
                                                       stays ? "; the one from before stays" : ""));
    // Each retry of a replacement would free the memory of the one that stays.
    if (!stays || !is_wanted) unapplied_.insert(key);
  }
}

}  // namespace commd::daemon
