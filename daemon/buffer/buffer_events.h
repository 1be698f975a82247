#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <memory>

#include "daemon/auth/access.h"
#include "daemon/group/outbox.h"
#include "daemon/spec/requests.h"

namespace commd::daemon {

/// How many operations of each rank a dump has, unless it is for a trace.
inline constexpr int kShortTrail = 16;

/// A copy with no more than those.
v1::Dump shortened(const v1::Dump& dump);

/// One client's view of the changes to buffers. Thread-safe.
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

/// What has happened to the buffers: news for watchers, past dumps and counts of faults. The
/// registry's mutex guards it.
class BufferEvents {
 public:
  explicit BufferEvents(const Config& config) : config_(config) {}

  /// The watcher hears of changes for as long as it is held.
  void subscribe(const std::shared_ptr<Watcher>& watcher);
  void publish(const v1::Buffer& buffer, bool removed);
  /// For a watcher that has yet to subscribe.
  void introduce(Watcher& watcher, const v1::Buffer& buffer) const;

  /// For a generation that is over. `ended_group_id` is 0 if its group went on.
  void remember(v1::Dump dump, std::uint64_t ended_group_id);
  /// The newest first, by the buffer's name or its alias. They last until the next remember().
  [[nodiscard]] std::vector<const v1::Dump*> past_dumps(Caller caller, const Key& key) const;
  [[nodiscard]] bool has_ended(std::uint64_t group_id) const;

  void count_fault(FaultKind kind) { ++faults_[kind]; }
  [[nodiscard]] const std::map<FaultKind, std::uint64_t>& faults() const { return faults_; }

 private:
  struct Past {
    v1::Dump dump;
    std::uint64_t ended_group_id;
  };

  [[nodiscard]] bool concerns(const Watcher& watcher, const v1::Buffer& buffer) const;

  const Config& config_;
  std::list<std::weak_ptr<Watcher>> watchers_;
  std::deque<Past> history_;
  std::map<FaultKind, std::uint64_t> faults_;
};

}  // namespace commd::daemon
