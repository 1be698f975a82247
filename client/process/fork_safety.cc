#include "client/process/fork_safety.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "proto/ipc/sockets.h"

namespace commd::client {
namespace {

struct Descriptors {
  std::mutex mutex;
  // gRPC closes a socket when it likes, so the inode tells whether a number still means it.
  std::map<int, ino_t> inodes;
  std::set<int> private_fds;
  std::map<const ChildAction*, std::function<void()>> actions;
  std::atomic<unsigned> generation{0};

  static Descriptors& get() {
    static Descriptors* const all = [] {
      auto* created = new Descriptors;
      pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                     [] { get().let_go(); });
      return created;
    }();
    return *all;
  }

  /// Swaps in a dead socket, so that the number is not reused under code that still holds it.
  void let_go() {
    ++generation;
    const UniqueFd dead(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    for (const auto& [fd, inode] : inodes) {
      if (socket_inode(fd) == inode) dup3(dead.get(), fd, O_CLOEXEC);
    }
    for (const int fd : private_fds) dup3(dead.get(), fd, O_CLOEXEC);
    for (const auto& [owner, action] : actions) action();
    mutex.unlock();
  }
};

}  // namespace

void close_in_children(int fd) {
  Descriptors& all = Descriptors::get();
  const std::lock_guard lock(all.mutex);
  all.inodes[fd] = socket_inode(fd);
}

PrivateFd::PrivateFd(UniqueFd fd) : fd_(std::move(fd)) {
  if (!fd_) return;
  const std::lock_guard lock(Descriptors::get().mutex);
  Descriptors::get().private_fds.insert(fd_.get());
}

PrivateFd::~PrivateFd() {
  if (!fd_) return;
  const std::lock_guard lock(Descriptors::get().mutex);
  Descriptors::get().private_fds.erase(fd_.get());
  fd_ = {};
}

ChildAction::ChildAction(std::function<void()> action) {
  const std::lock_guard lock(Descriptors::get().mutex);
  Descriptors::get().actions.emplace(this, std::move(action));
}

ChildAction::~ChildAction() {
  decltype(Descriptors::actions)::node_type action;  // What it holds goes after the lock.
  const std::lock_guard lock(Descriptors::get().mutex);
  action = Descriptors::get().actions.extract(this);
}

unsigned fork_generation() { return Descriptors::get().generation; }

}  // namespace commd::client
