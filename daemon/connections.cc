#include "daemon/connections.h"

#include <poll.h>

#include <algorithm>

#include "kernels/core/fail.h"
#include "proto/ipc/sockets.h"

namespace commd::daemon {
namespace {

bool has_hung_up(int fd) {
  pollfd socket{fd, POLLRDHUP, 0};
  return poll(&socket, 1, 0) != 0;
}

}  // namespace

bool Connections::add(int fd) {
  constexpr std::int64_t kMaxExcess = 64;
  const uid_t uid = Caller::of_socket(fd).uid;
  const std::lock_guard lock(mutex_);
  std::map<int, Open>& open = open_[uid];
  open.erase(fd);
  std::int64_t excess = 0;
  if (std::ssize(open) >= limit_) {
    std::erase_if(open, [](const auto& item) {
      return socket_inode(item.first) != item.second.inode || has_hung_up(item.first);
    });
    excess = std::ranges::count_if(open, [](const auto& item) { return item.second.excess; });
  }
  const bool full = std::ssize(open) - excess >= limit_;
  if (full && excess >= kMaxExcess) return false;
  open[fd] = {socket_inode(fd), full};
  return true;
}

Caller Connections::identify(int fd) {
  const Caller caller = Caller::of_socket(fd);
  const std::lock_guard lock(mutex_);
  const std::map<int, Open>& open = open_[caller.uid];
  if (const auto found = open.find(fd); found != open.end() && found->second.excess) {
    fail(ErrorCode::kOutOfMemory,
         "uid {} has {} connections, which is the limit; close some, or raise "
         "limits.connections_per_uid",
         caller.uid, limit_);
  }
  return caller;
}

}  // namespace commd::daemon
