#include "daemon/listener.h"

#include <fcntl.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <filesystem>
#include <list>
#include <thread>

#include "kernels/core/fail.h"
#include "kernels/core/text.h"
#include "proto/ipc/sockets.h"

namespace commd::daemon {
namespace {

using Clock = std::chrono::steady_clock;

/// A connection that has yet to send its token.
struct Caller {
  UniqueFd socket;
  Clock::time_point deadline;
};

/// The file stays when the daemon exits: removing it would let two daemons lock different files.
UniqueFd take_lock(const std::string& path) {
  check_socket_path(fd_socket_path(path));
  std::error_code ignored;  // Opening the lock says what is wrong.
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  const std::string lock_path = path + ".lock";
  UniqueFd lock(open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0660));
  if (!lock) {
    const std::string reason = std::generic_category().message(errno);
    fail(ErrorCode::kInvalidArgument, "cannot open {}: {}; choose another path with --socket",
         quote(lock_path), reason);
  }
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    fail(ErrorCode::kConflict,
         "another commd is serving {}; stop it, or choose another path with --socket", quote(path));
  }
  return lock;
}

/// With the lock held, a socket at the path is a dead daemon's. Anything else is somebody's file.
UniqueFd replace_socket(const std::string& path, int type) {
  struct stat info{};
  if (lstat(path.c_str(), &info) == 0) {
    if (!S_ISSOCK(info.st_mode))
      fail(ErrorCode::kConflict, "{} exists and is not a socket", quote(path));
    unlink(path.c_str());
  }
  return listen_on(path, type);
}

UniqueFd accept_from(const UniqueFd& socket) {
  UniqueFd connection(accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!connection && (errno == EMFILE || errno == ENFILE)) {
    spdlog::error("out of file descriptors, so connections must wait");
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  return connection;
}

/// True when there is no more to do for this caller.
bool try_redeem(const Caller& caller, Tokens& tokens) {
  std::string token(kTokenBytes + 1, '\0');
  const ssize_t length = recv(caller.socket.get(), token.data(), token.size(), 0);
  if (length < 0 && errno == EAGAIN) return Clock::now() > caller.deadline;
  if (length <= 0) return true;
  token.resize(length);
  try {
    const Tokens::Fds fds = tokens.redeem(token);
    send_fds(caller.socket.get(), fds.numbers);
  } catch (const Error& error) {
    spdlog::warn("{}", error.what());
  }
  return true;
}

}  // namespace

Listener::Listener(std::string path)
    : path_(std::move(path)),
      lock_(take_lock(path_)),
      grpc_socket_(replace_socket(path_, SOCK_STREAM)),
      fd_socket_(replace_socket(fd_socket_path(path_), SOCK_SEQPACKET)) {}

Listener::~Listener() {
  unlink(path_.c_str());
  unlink(fd_socket_path(path_).c_str());
}

void Listener::serve(const std::function<void(UniqueFd)>& on_connection, Tokens& tokens,
                     const UniqueFd& stop) {
  constexpr std::chrono::seconds kTokenPatience{5};
  std::list<Caller> callers;
  while (true) {
    std::vector<pollfd> watched{
        {stop.get(), POLLIN, 0}, {grpc_socket_.get(), POLLIN, 0}, {fd_socket_.get(), POLLIN, 0}};
    for (const Caller& caller : callers) watched.push_back({caller.socket.get(), POLLIN, 0});
    poll(watched.data(), watched.size(), callers.empty() ? -1 : 1000);
    if (watched.front().revents != 0) return;

    if (UniqueFd connection = accept_from(grpc_socket_)) on_connection(std::move(connection));
    if (UniqueFd connection = accept_from(fd_socket_)) {
      callers.push_back({std::move(connection), Clock::now() + kTokenPatience});
    }
    callers.remove_if([&](const Caller& caller) { return try_redeem(caller, tokens); });
  }
}

}  // namespace commd::daemon
