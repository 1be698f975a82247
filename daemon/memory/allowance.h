#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace commd::daemon {

/// What one user may have of `limit`, so that some is left for the others.
constexpr std::int64_t share_of(std::int64_t limit) { return limit - limit / 4; }

/// Something of which the process has a limited number, and how many each uid holds. Thread-safe.
class Allowance {
 public:
  /// Counts for as long as it is held, which must not be longer than the allowance lives.
  using Hold = std::shared_ptr<void>;

  /// `name` is a plural. `advice` says how to get more.
  Allowance(std::string name, std::string advice, std::function<std::int64_t()> limit)
      : name_(std::move(name)), advice_(std::move(advice)), limit_(std::move(limit)) {}

  /// Throws kOutOfMemory unless `uid` may have `count` more. An operator's brief needs may
  /// `exceed_share`, or a user with too much could not be relieved of it.
  void require(uid_t uid, std::int64_t count, bool exceed_share = false) const;
  Hold hold(uid_t uid, std::int64_t count);

 private:
  std::string name_;
  std::string advice_;
  std::function<std::int64_t()> limit_;
  mutable std::mutex mutex_;
  std::int64_t total_ = 0;
  std::map<uid_t, std::int64_t> held_;
};

// What the process's limits leave for clients, after the daemon's and the driver's own needs.
std::int64_t descriptors_for_clients();
std::int64_t threads_for_clients();

}  // namespace commd::daemon
