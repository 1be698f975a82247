#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "daemon/session.h"

namespace commd::daemon {

/// A worker's place in a session.
struct Member {
  std::shared_ptr<Session> session;
  int rank = 0;
  std::chrono::milliseconds join_timeout{};
  std::chrono::steady_clock::time_point since;
  std::function<bool()> cancelled;
};

/// What a member needs in order to map the buffer.
struct Offer {
  v1::AttachResponse::Grant grant;
  std::vector<int> fds;
  std::shared_ptr<const void> owner_of_fds;
};

/// Every buffer of the daemon. Thread-safe.
class Registry {
 public:
  explicit Registry(Platform& platform) : platform_(platform), executor_(platform) {}

  v1::Buffer create(const v1::CreateBufferRequest& request);
  v1::Buffer get(const Key& key);
  std::vector<v1::Buffer> list(const std::string& name_space);
  /// True if it existed.
  bool destroy(const Key& key, bool force);

  // The steps of attaching. If a step throws, it throws for all of the ranks.

  /// Creates the buffer if need be. Every member must later depart().
  Member join(const Join& join, std::function<bool()> cancelled);
  /// Waits until all ranks have joined.
  Offer await_offer(const Member& member);
  /// Waits until all ranks have mapped.
  void await_ready(const Member& member, const v1::AttachRequest::Mapped& mapped);
  void depart(const Member& member, bool cleanly);

  /// Fails the buffers that need this daemon in order to run. Inline buffers carry on.
  void shut_down();

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  struct Entry {
    v1::BufferSpec spec;
    std::vector<int> devices;  // Fixed for a persistent buffer, and otherwise empty.
    std::shared_ptr<const Storage> storage;
    std::shared_ptr<Session> session;
  };

  /// A join that failed, kept for the ranks that had not arrived to hear it.
  struct Refusal {
    Error error;
    RankSet told;
    Clock::time_point expires;
  };

  [[nodiscard]] v1::Buffer describe(const Key& key, const Entry& entry) const;
  void await_vacancy(Lock& lock, const Key& key, const Member& member);
  void drop_stale_refusals(const Key& key, int rank);
  void refuse(const Key& key, int rank, const Error& error);
  std::shared_ptr<Session> admit(const Key& key, const Join& join);
  void await_others(Lock& lock, const Member& member, RankSet (Session::*missing)() const,
                    const char* step);
  void end_session(const Key& key, const Error& verdict);

  Platform& platform_;
  Executor executor_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Key, Entry> entries_;
  std::map<Key, Refusal> refusals_;
  bool stopping_ = false;
};

}  // namespace commd::daemon
