#pragma once

#include <atomic>
#include <list>
#include <memory>

#include "daemon/auth/access.h"
#include "daemon/group/outbox.h"

namespace commd::daemon {

/// One client's view of the feed. Thread-safe.
class Watcher {
 public:
  /// A serialised WatchBuffersResponse, which all watchers share.
  using Event = std::shared_ptr<const std::string>;

  Watcher(Caller caller, v1::WatchBuffersRequest filter)
      : caller(caller), filter(std::move(filter)) {}

  /// One that is `first` shows a buffer as it was when the watch began.
  void push(const Event& event, bool first);
  /// Empty if nothing comes in time. Throws if the watcher has fallen too far behind.
  std::optional<v1::WatchBuffersResponse> next(std::chrono::milliseconds timeout);

  const Caller caller;
  const v1::WatchBuffersRequest filter;

 private:
  Outbox<Event> events_;
  std::atomic<std::int64_t> backlog_bytes_ = 0;
  std::atomic<std::int64_t> first_bytes_ = 0;
};

/// Those who watch the registry's buffers. The registry's mutex guards it.
class Feed {
 public:
  explicit Feed(const Config& config) : config_(config) {}

  /// The watcher hears of changes for as long as it is held.
  void subscribe(const std::shared_ptr<Watcher>& watcher);
  void publish(const v1::Buffer& buffer, bool removed);
  /// For a watcher that has yet to subscribe.
  void introduce(Watcher& watcher, const v1::Buffer& buffer) const;

 private:
  [[nodiscard]] bool concerns(const Watcher& watcher, const v1::Buffer& buffer) const;

  const Config& config_;
  std::list<std::weak_ptr<Watcher>> watchers_;
};

}  // namespace commd::daemon
