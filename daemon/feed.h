#pragma once

#include <list>
#include <memory>

#include "daemon/access.h"
#include "daemon/outbox.h"

namespace commd::daemon {

struct Watcher {
  Caller caller;
  v1::WatchBuffersRequest filter;
  /// Closed if the watcher falls too far behind.
  Outbox<v1::WatchBuffersResponse> events{};
};

/// Those who watch the registry's buffers. The registry's mutex guards it.
class Feed {
 public:
  explicit Feed(const Config& config) : config_(config) {}

  /// The watcher hears of changes for as long as it is held.
  void subscribe(const std::shared_ptr<Watcher>& watcher);
  void publish(const v1::Buffer& buffer, bool removed);
  /// If the watcher may see the buffer, and wants to.
  void tell(Watcher& watcher, const v1::Buffer& buffer, bool removed) const;

 private:
  const Config& config_;
  std::list<std::weak_ptr<Watcher>> watchers_;
};

}  // namespace commd::daemon
