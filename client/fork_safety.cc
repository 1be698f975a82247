#include "client/fork_safety.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <atomic>
#include <map>
#include <mutex>

#include "proto/ipc/unique_fd.h"

namespace commd::client {
namespace {

ino_t socket_inode(int fd) {
  struct stat info{};
  return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

struct Sockets {
  std::mutex mutex;
  // gRPC closes a socket when it likes, so the inode tells whether a number still means it.
  std::map<int, ino_t> inodes;
  std::atomic<unsigned> generation{0};

  static Sockets& get() {
    static Sockets* const sockets = [] {
      auto* created = new Sockets;
      pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                     [] { get().let_go(); });
      return created;
    }();
    return *sockets;
  }

  /// Swaps in a dead socket, so that the number is not reused under code that still holds it.
  void let_go() {
    ++generation;
    const UniqueFd dead(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    for (const auto& [fd, inode] : inodes) {
      if (socket_inode(fd) == inode) dup3(dead.get(), fd, O_CLOEXEC);
    }
    mutex.unlock();
  }
};

}  // namespace

void close_in_children(int fd) {
  Sockets& sockets = Sockets::get();
  const std::lock_guard lock(sockets.mutex);
  sockets.inodes[fd] = socket_inode(fd);
}

unsigned fork_generation() { return Sockets::get().generation; }

}  // namespace commd::client
