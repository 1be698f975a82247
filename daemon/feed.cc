#include "daemon/feed.h"

namespace commd::daemon {

void Feed::subscribe(const std::shared_ptr<Watcher>& watcher) {
  watchers_.remove_if([](const auto& other) { return other.expired(); });
  watchers_.push_back(watcher);
}

void Feed::publish(const v1::Buffer& buffer, bool removed) {
  for (const auto& subscription : watchers_) {
    if (const auto watcher = subscription.lock()) tell(*watcher, buffer, removed);
  }
}

void Feed::tell(Watcher& watcher, const v1::Buffer& buffer, bool removed) const {
  // Beyond a first event for every buffer.
  constexpr std::int64_t kMaxBacklog = 4096;
  const auto passes = [](const std::string& filter, const std::string& name) {
    return filter.empty() || filter == name;
  };
  if (!may_use(config_, watcher.caller, buffer.owner_uid(), buffer.spec()) ||
      !passes(watcher.filter.namespace_(), buffer.key().namespace_()) ||
      !passes(watcher.filter.name(), buffer.key().name())) {
    return;
  }
  v1::WatchBuffersResponse event;
  *event.mutable_buffer() = buffer;
  event.set_removed(removed);
  const auto waiting = static_cast<std::int64_t>(watcher.events.push(std::move(event)));
  if (waiting > config_.limits.buffers + kMaxBacklog) watcher.events.close();
}

}  // namespace commd::daemon
