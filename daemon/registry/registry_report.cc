// What operators see of the registry's buffers.
#include <fmt/chrono.h>
#include <spdlog/spdlog.h>

#include "daemon/registry/registry.h"
#include "kernels/base/fail.h"
#include "kernels/core/fault_report.h"

namespace commd::daemon {

v1::Buffer Registry::get(Caller caller, const Key& key) {
  const Lock lock(mutex_);
  return find_visible(caller, key)->describe();
}

std::vector<v1::Buffer> Registry::list(Caller caller, const std::string& name_space) {
  const Lock lock(mutex_);
  std::vector<v1::Buffer> buffers;
  for (const auto& [key, entry] : entries_) {
    if ((name_space.empty() || key.name_space == name_space) &&
        may_use(config_, caller, entry->record)) {
      buffers.push_back(entry->describe());
    }
  }
  return buffers;
}

std::shared_ptr<Watcher> Registry::watch(Caller caller, const v1::WatchBuffersRequest& filter) {
  auto watcher = std::make_shared<Watcher>(caller, filter);
  const Lock lock(mutex_);
  for (const auto& [key, entry] : entries_) feed_.introduce(*watcher, entry->describe());
  feed_.subscribe(watcher);
  return watcher;
}

std::vector<v1::Dump> Registry::dump(Caller caller, const Key& key) {
  constexpr std::size_t kMaxDumps = 4;
  const Lock lock(mutex_);
  std::vector<v1::Dump> dumps;
  const EntryPtr entry = find(key);
  if (entry && entry->has_group() && may_use(config_, caller, entry->record)) {
    dumps.push_back(entry->dump(""));
  }
  for (const Past& past : history_) {
    const v1::Buffer& buffer = past.dump.buffer();
    if (dumps.size() < kMaxDumps && Key{buffer.key().namespace_(), buffer.key().name()} == key &&
        may_use(config_, caller, buffer.owner_uid(), buffer.spec())) {
      dumps.push_back(past.dump);
    }
  }
  if (dumps.empty()) {
    fail(ErrorCode::kNotFound, "{} has had no workers that this daemon remembers", key.label());
  }
  return dumps;
}

std::vector<v1::DeviceUse> Registry::device_uses() {
  const Lock lock(mutex_);
  return quotas_.uses();
}

MetricsSnapshot Registry::snapshot() {
  const Lock lock(mutex_);
  MetricsSnapshot snapshot{{}, faults_, quotas_.user_uses()};
  for (const auto& [key, entry] : entries_) {
    MetricsSnapshot::Buffer& buffer = snapshot.buffers.emplace_back();
    buffer.description = entry->describe();
    if (entry->has_group()) buffer.latencies = entry->group->progress().latencies();
    if (entry->served) buffer.lingered = entry->served->persistent_kernel().operations();
  }
  return snapshot;
}

std::int64_t Registry::count_in_use() {
  const Lock lock(mutex_);
  return std::ranges::count_if(entries_, [](const auto& item) { return item.second->is_in_use(); });
}

std::vector<std::string> Registry::problems() {
  const Lock lock(mutex_);
  std::vector<std::string> texts;
  texts.reserve(problems_.size());
  for (const auto& [topic, text] : problems_) texts.push_back(text);
  return texts;
}

void Registry::report_problem(const std::string& topic, const std::string& text) {
  const Lock lock(mutex_);
  note_problem(topic, text);
}

/// Only the start of a problem is logged, since its words may change with each try.
void Registry::note_problem(const std::string& topic, const std::string& text) {
  if (text.empty()) {
    problems_.erase(topic);
  } else if (problems_.insert_or_assign(topic, text).second) {
    spdlog::error("{}", text);
  }
}

/// Tells watchers, unless nothing but the counts of traffic has changed.
void Registry::publish(Entry& entry) {
  if (entry.removed) return;
  note_fault(entry);
  if (entry.has_group()) store_sys(entry.group->page().waiting, entry.group->waiting());
  const v1::Buffer buffer = entry.describe();
  v1::Buffer steady = buffer;
  for (v1::Rank& rank : *steady.mutable_ranks()) {
    rank.clear_operation();
    rank.clear_input_bytes();
    rank.clear_expert_tokens();
    rank.clear_dropped_choices();
  }
  if (steady.has_relay()) steady.mutable_relay()->clear_sent_bytes();
  std::string bytes = steady.SerializeAsString();
  if (bytes == entry.published) return;
  entry.published = std::move(bytes);
  feed_.publish(buffer, false);
}

void Registry::note_fault(const Entry& entry) {
  if (!entry.has_group() || entry.group->fault_noted) return;
  const StatusPage& status = entry.group->page().status;
  const std::optional<Error> fault = read_fault(status, entry.key.name);
  if (!fault) return;
  entry.group->fault_noted = true;
  v1::AttachResponse step;
  step.mutable_failed();
  for (const auto& worker : entry.group->workers()) {
    if (worker) worker->outbox.push(step);
  }
  ++faults_[fault_kind(status)];
  spdlog::warn("namespace \"{}\", {}", entry.key.name_space, fault->what());
}

void Registry::remember(Past past) {
  constexpr std::size_t kMaxPast = 256;
  if (history_.size() == kMaxPast) history_.pop_back();
  *past.dump.mutable_ending() += fmt::format(", at {:%FT%TZ}", fmt::gmtime(std::time(nullptr)));
  history_.push_front(std::move(past));
}

}  // namespace commd::daemon
