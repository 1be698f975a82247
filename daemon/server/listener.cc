#include "daemon/server/listener.h"

#include <fcntl.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <list>
#include <thread>

#include "daemon/auth/caller.h"
#include "daemon/executor/polling.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "proto/ipc/fd_passing.h"
#include "proto/ipc/sockets.h"

namespace commd::daemon {
namespace {

/// A connection to the descriptor socket.
struct Visitor {
  UniqueFd socket;
  uid_t uid;
  Clock::time_point deadline;
  TransferReader transfer{};
  std::unique_ptr<Claim> claim{};
};

/// The file stays when the daemon exits: removing it would let two daemons lock different files.
UniqueFd take_lock(const std::string& path) {
  check_socket_path(fd_socket_path(path));
  std::error_code ignored;  // Opening the lock says what is wrong.
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  const std::string lock_path = path + ".lock";
  UniqueFd lock(open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock) {
    const std::string reason = std::generic_category().message(errno);
    fail_invalid("cannot open {}: {}; choose another path with --socket", quote(lock_path), reason);
  }
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    fail(ErrorCode::kConflict,
         "another commd is serving {}; stop it, or choose another path with --socket", quote(path));
  }
  return lock;
}

/// With the lock held, a socket at the path is a dead daemon's. Anything else is somebody's file.
UniqueFd replace_socket(const std::string& path, int type, mode_t mode,
                        std::optional<gid_t> group) {
  struct stat info{};
  if (lstat(path.c_str(), &info) == 0) {
    if (!S_ISSOCK(info.st_mode))
      fail(ErrorCode::kConflict, "{} exists and is not a socket", quote(path));
    unlink(path.c_str());
  }
  UniqueFd socket = bind_to(path, type);
  // Nobody can connect before it listens.
  if (group && lchown(path.c_str(), -1, *group) != 0) {
    fail_errno(fmt::format("give the socket to group {}", *group));
  }
  if (chmod(path.c_str(), mode) != 0) fail_errno("set the socket's mode");
  if (listen(socket.get(), SOMAXCONN) != 0) fail_errno("listen on the socket");
  return socket;
}

/// 0 if there is no such file.
ino_t inode_at(const std::string& path) {
  struct stat info{};
  return lstat(path.c_str(), &info) == 0 ? info.st_ino : 0;
}

UniqueFd accept_from(const UniqueFd& socket) {
  UniqueFd connection(accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!connection && (errno == EMFILE || errno == ENFILE)) {
    spdlog::error("out of file descriptors, so connections must wait");
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  return connection;
}

/// True when there is no more to do for this visitor.
bool attend(Visitor& visitor, Tokens& tokens) {
  TransferReader& transfer = visitor.transfer;
  try {
    while (!transfer.is_complete()) {
      if (!transfer.read_packet(visitor.socket.get())) return Clock::now() > visitor.deadline;
      if (!visitor.claim) visitor.claim = tokens.redeem(transfer.token(), visitor.uid);
      if (!visitor.claim || transfer.fds().size() > visitor.claim->wanted) return true;
    }
    visitor.claim->handed_back.set_value(std::move(transfer.fds()));
    send_transfer(visitor.socket.get(), "", visitor.claim->fds);
  } catch (const Error& error) {
    if (visitor.claim) spdlog::warn("uid {}: {}", visitor.uid, error.what());
  }
  return true;
}

void receive(std::list<Visitor>& visitors, UniqueFd connection) {
  constexpr std::chrono::seconds kTimeout{5};
  constexpr int kMaxVisitorsPerUid = 256;
  const uid_t uid = Caller::of_socket(connection.get()).uid;
  if (std::ranges::count(visitors, uid, &Visitor::uid) >= kMaxVisitorsPerUid) return;
  visitors.push_back({std::move(connection), uid, Clock::now() + kTimeout});
}

}  // namespace

Listener::Listener(const Config& config)
    : path_(config.socket), mode_(config.socket_mode), group_(config.socket_group) {
  claim_path();
}

Listener::~Listener() {
  if (!holds_lock()) return;
  unlink(path_.c_str());
  unlink(fd_socket_path(path_).c_str());
}

bool Listener::holds_lock() const {
  return lock_inode_ != 0 && inode_at(path_ + ".lock") == lock_inode_;
}

bool Listener::may_have_orphans() const { return lseek(lock_.get(), 0, SEEK_END) > 0; }

void Listener::note_workers(bool may_have_any) const {
  std::ignore = ftruncate(lock_.get(), may_have_any ? 1 : 0);
}

void Listener::claim_path() {
  const bool is_new = !holds_lock();
  if (is_new) {
    lock_ = take_lock(path_);
    lock_inode_ = inode_at(path_ + ".lock");
  }
  // First, so that it is there for whoever finds the other.
  if (is_new || inode_at(fd_socket_path(path_)) == 0)
    fd_socket_ = replace_socket(fd_socket_path(path_), SOCK_SEQPACKET, mode_, group_);
  if (is_new || inode_at(path_) == 0)
    grpc_socket_ = replace_socket(path_, SOCK_STREAM, mode_, group_);
}

bool Listener::mend() {
  if (holds_lock() && inode_at(path_) != 0 && inode_at(fd_socket_path(path_)) != 0) return true;
  try {
    claim_path();
    note_workers(true);
    spdlog::warn("files of {} were deleted, and have been made again", quote(path_));
    problem_.clear();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kConflict && !holds_lock()) {
      spdlog::error(
          "{} was deleted, and another commd has taken it; leaving the workers to that one",
          quote(path_));
      return false;
    }
    if (std::exchange(problem_, error.what()) != error.what())
      spdlog::error("{} was deleted, so no client can connect: {}", quote(path_), problem_);
  }
  return true;
}

void Listener::serve(const std::function<void(UniqueFd)>& on_connection, Tokens& tokens,
                     const UniqueFd& stop) {
  constexpr std::chrono::milliseconds kLookInterval{500};
  std::list<Visitor> visitors;
  for (Clock::time_point next_look;;) {
    std::vector<pollfd> watched{
        {stop.get(), POLLIN, 0}, {grpc_socket_.get(), POLLIN, 0}, {fd_socket_.get(), POLLIN, 0}};
    for (const Visitor& visitor : visitors) watched.push_back({visitor.socket.get(), POLLIN, 0});
    poll(watched.data(), watched.size(), static_cast<int>(kLookInterval.count()));
    if (watched.front().revents != 0) break;
    if (Clock::now() >= next_look) {
      next_look = Clock::now() + kLookInterval;
      if (!mend()) break;
    }

    if (UniqueFd connection = accept_from(grpc_socket_)) on_connection(std::move(connection));
    if (UniqueFd connection = accept_from(fd_socket_)) receive(visitors, std::move(connection));
    visitors.remove_if([&](Visitor& visitor) { return attend(visitor, tokens); });
  }
  grpc_socket_ = {};
  fd_socket_ = {};
}

}  // namespace commd::daemon
