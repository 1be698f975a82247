#pragma once

#include <sys/epoll.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <thread>

#include "daemon/auth/caller.h"
#include "daemon/config/config.h"
#include "daemon/memory/allowance.h"
#include "kernels/base/unique_fd.h"

namespace commd::daemon {

/// The clients' connections. gRPC gets one end of a socket pair for each, and a thread here passes
/// the bytes on. So the daemon can bound what a client sends, see at once that it has hung up, and
/// drop one that does not read. Thread-safe.
class Connections {
 public:
  struct Peer {
    Caller caller;
    bool is_admin = false;
    std::function<bool()> has_hung_up;
  };

  Connections(const Config& config, Allowance& descriptors);
  ~Connections();
  Connections(const Connections&) = delete;
  Connections& operator=(const Connections&) = delete;

  void configure(const Config& config);
  /// Returns the end for gRPC, or nothing. A few past a limit are let in, for a change or to be
  /// told why.
  UniqueFd add(UniqueFd client);
  /// Who is behind gRPC's `fd`. Throws kOutOfMemory if the connection came past a limit, unless the
  /// call `is_change`: a user at the limit must still be able to reset or free what it has.
  Peer identify(int fd, bool is_change);
  void hang_up_all();

 private:
  struct End;
  struct Link;
  struct Counts {
    std::int64_t admitted = 0;
    std::int64_t excess = 0;
  };

  void require_room(uid_t uid, const Counts& counts) const;
  void run(const std::stop_token& stop);
  std::span<epoll_event> wait(std::span<epoll_event> room, int timeout_ms) const;
  bool pass_bytes(std::span<const epoll_event> events);
  void remove_closed();
  void watch(Link& link, int operation) const;
  void remove(const Link& link);

  Allowance& descriptors_;
  UniqueFd epoll_;
  UniqueFd stop_;
  std::mutex mutex_;
  std::int64_t limit_per_uid_ = 0;
  std::set<uid_t> admin_uids_;
  std::map<uid_t, Counts> counts_;
  std::map<std::uint64_t, std::shared_ptr<Link>> links_;
  std::uint64_t last_id_ = 0;
  std::map<int, std::uint64_t> id_of_fd_;  // gRPC closes its end when it likes.
  std::jthread thread_;
};

}  // namespace commd::daemon
