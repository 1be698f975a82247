#include "daemon/buffer/buffer_events.h"

#include <fmt/chrono.h>

#include "kernels/base/fail.h"

namespace commd::daemon {
namespace {

Watcher::Event make_event(const v1::Buffer& buffer, bool removed) {
  v1::WatchBuffersResponse event;
  *event.mutable_buffer() = buffer;
  event.set_removed(removed);
  return std::make_shared<const std::string>(event.SerializeAsString());
}

bool is_called(const v1::Buffer& buffer, const std::string& name) {
  return name == buffer.key().name() || name == buffer.alias();
}

}  // namespace

v1::Dump shortened(const v1::Dump& dump) {
  v1::Dump copy;
  *copy.mutable_buffer() = dump.buffer();
  copy.set_ending(dump.ending());
  for (const v1::Dump::Trail& whole : dump.trails()) {
    v1::Dump::Trail& trail = *copy.add_trails();
    trail.set_rank(whole.rank());
    const auto& all = whole.operations();
    trail.mutable_operations()->Add(all.end() - std::min(all.size(), kShortTrail), all.end());
  }
  return copy;
}

void Watcher::push(const Event& event, bool first) {
  // Beyond what a change to every buffer at once would take.
  constexpr std::int64_t kMaxBacklogBytes = 1 << 20;
  if (first) first_bytes_ += std::ssize(*event);
  events_.push(event);
  backlog_bytes_ += std::ssize(*event);
  if (backlog_bytes_ > first_bytes_ + kMaxBacklogBytes) events_.close();
}

std::optional<v1::WatchBuffersResponse> Watcher::next(std::chrono::milliseconds timeout) {
  const std::optional<Event> event = events_.pop(timeout);
  if (events_.is_closed())
    fail(ErrorCode::kOutOfMemory, "the watcher fell too far behind; watch again");
  if (!event) return std::nullopt;
  backlog_bytes_ -= std::ssize(**event);
  v1::WatchBuffersResponse response;
  response.ParseFromString(**event);
  return response;
}

void BufferEvents::subscribe(const std::shared_ptr<Watcher>& watcher) {
  watchers_.remove_if([](const auto& other) { return other.expired(); });
  watchers_.push_back(watcher);
}

void BufferEvents::publish(const v1::Buffer& buffer, bool removed) {
  Watcher::Event event;
  for (const auto& subscription : watchers_) {
    const auto watcher = subscription.lock();
    if (!watcher || !concerns(*watcher, buffer)) continue;
    if (!event) event = make_event(buffer, removed);
    watcher->push(event, false);
  }
}

void BufferEvents::introduce(Watcher& watcher, const v1::Buffer& buffer) const {
  if (concerns(watcher, buffer)) watcher.push(make_event(buffer, false), true);
}

void BufferEvents::remember(v1::Dump dump, std::uint64_t ended_group_id) {
  constexpr std::size_t kMaxPast = 256;
  constexpr std::size_t kMaxWhole = 16;  // Each may take 3 MiB.
  if (history_.size() == kMaxPast) history_.pop_back();
  if (history_.size() >= kMaxWhole) {
    v1::Dump& older = history_[kMaxWhole - 1].dump;
    older = shortened(older);
  }
  *dump.mutable_ending() += fmt::format(", at {:%FT%TZ}", fmt::gmtime(std::time(nullptr)));
  history_.push_front({std::move(dump), ended_group_id});
}

std::vector<const v1::Dump*> BufferEvents::past_dumps(Caller caller, const Key& key) const {
  std::vector<const v1::Dump*> dumps;
  for (const Past& past : history_) {
    const v1::Buffer& buffer = past.dump.buffer();
    if (buffer.key().namespace_() == key.name_space && is_called(buffer, key.name) &&
        may_use(config_, caller, buffer.owner_uid(), buffer.spec()))
      dumps.push_back(&past.dump);
  }
  return dumps;
}

bool BufferEvents::has_ended(std::uint64_t group_id) const {
  return std::ranges::count(history_, group_id, &Past::ended_group_id) > 0;
}

bool BufferEvents::concerns(const Watcher& watcher, const v1::Buffer& buffer) const {
  const v1::WatchBuffersRequest& filter = watcher.filter;
  return may_use(config_, watcher.caller, buffer.owner_uid(), buffer.spec()) &&
         (filter.namespace_().empty() || filter.namespace_() == buffer.key().namespace_()) &&
         (filter.name().empty() || is_called(buffer, filter.name()));
}

}  // namespace commd::daemon
