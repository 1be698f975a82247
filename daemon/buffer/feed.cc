#include "daemon/buffer/feed.h"

#include "kernels/base/fail.h"

namespace commd::daemon {
namespace {

Watcher::Event make_event(const v1::Buffer& buffer, bool removed) {
  v1::WatchBuffersResponse event;
  *event.mutable_buffer() = buffer;
  event.set_removed(removed);
  return std::make_shared<const std::string>(event.SerializeAsString());
}

}  // namespace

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

void Feed::subscribe(const std::shared_ptr<Watcher>& watcher) {
  watchers_.remove_if([](const auto& other) { return other.expired(); });
  watchers_.push_back(watcher);
}

void Feed::publish(const v1::Buffer& buffer, bool removed) {
  Watcher::Event event;
  for (const auto& subscription : watchers_) {
    const auto watcher = subscription.lock();
    if (!watcher || !concerns(*watcher, buffer)) continue;
    if (!event) event = make_event(buffer, removed);
    watcher->push(event, false);
  }
}

void Feed::introduce(Watcher& watcher, const v1::Buffer& buffer) const {
  if (concerns(watcher, buffer)) watcher.push(make_event(buffer, false), true);
}

bool Feed::concerns(const Watcher& watcher, const v1::Buffer& buffer) const {
  const auto passes = [](const std::string& filter, const std::string& name) {
    return filter.empty() || filter == name;
  };
  return may_use(config_, watcher.caller, buffer.owner_uid(), buffer.spec()) &&
         passes(watcher.filter.namespace_(), buffer.key().namespace_()) &&
         passes(watcher.filter.name(), buffer.key().name());
}

}  // namespace commd::daemon
