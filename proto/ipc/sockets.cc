#include "proto/ipc/sockets.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstdlib>
#include <cstring>

#include "kernels/core/fail.h"
#include "kernels/core/text.h"

namespace commd {
namespace {

constexpr int kReplyTimeoutSeconds = 10;
constexpr std::size_t kMaxFds = 64;

sockaddr_un address_of(const std::string& path) {
  sockaddr_un address{AF_UNIX, {}};
  if (path.empty() || path.size() >= sizeof address.sun_path ||
      path.find('\0') != std::string::npos) {
    fail(ErrorCode::kInvalidArgument, "socket path {} has {} bytes; it needs 1 to {}, with no NUL",
         quote(path), path.size(), sizeof address.sun_path - 1);
  }
  path.copy(address.sun_path, path.size());
  return address;
}

UniqueFd open_socket(int type) {
  UniqueFd fd(socket(AF_UNIX, type | SOCK_CLOEXEC, 0));
  if (!fd) fail_errno("open a socket");
  return fd;
}

/// One byte of data, which a control message needs in order to travel.
struct FdMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxFds * sizeof(int))> control{};
  msghdr header{nullptr, 0, &data, 1, control.data(), control.size(), 0};
};

}  // namespace

std::string default_socket_path() {
  const char* path = std::getenv("COMMD_SOCKET");  // NOLINT(concurrency-mt-unsafe)
  return path != nullptr && *path != '\0' ? path : "/run/commd/commd.sock";
}

void check_socket_path(const std::string& path) { address_of(path); }

UniqueFd listen_on(const std::string& path, int type) {
  const sockaddr_un address = address_of(path);
  UniqueFd fd = open_socket(type | SOCK_NONBLOCK);
  if (bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0) {
    const int number = errno;
    fail_errno("listen on " + quote(path), number);
  }
  return fd;
}

UniqueFd connect_to(const std::string& path, int type) {
  const sockaddr_un address = address_of(path);
  UniqueFd fd = open_socket(type | SOCK_NONBLOCK);
  if (connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    const std::string reason = std::generic_category().message(errno);
    fail(ErrorCode::kUnavailable,
         "cannot reach a daemon at {}: {}; start commd, or point COMMD_SOCKET at its socket",
         quote(path), reason);
  }
  return fd;
}

void send_fds(int socket, std::span<const int> fds) {
  FdMessage message;
  message.header.msg_controllen = 0;
  if (!fds.empty() && fds.size() <= kMaxFds) {
    message.header.msg_controllen = CMSG_SPACE(fds.size_bytes());
    auto* rights = reinterpret_cast<cmsghdr*>(message.control.data());
    rights->cmsg_len = CMSG_LEN(fds.size_bytes());
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
  }
  if (sendmsg(socket, &message.header, MSG_NOSIGNAL | MSG_DONTWAIT) < 0) {
    fail_errno("send file descriptors");
  }
}

std::vector<UniqueFd> redeem_token(const std::string& socket_path, const std::string& token) {
  const UniqueFd socket = connect_to(fd_socket_path(socket_path), SOCK_SEQPACKET);
  if (send(socket.get(), token.data(), token.size(), MSG_NOSIGNAL) < 0) fail_errno("send a token");
  pollfd reply{socket.get(), POLLIN, 0};
  if (TEMP_FAILURE_RETRY(poll(&reply, 1, kReplyTimeoutSeconds * 1000)) == 0) {
    fail(ErrorCode::kUnavailable, "the daemon sent no file descriptors in {} s",
         kReplyTimeoutSeconds);
  }
  FdMessage message;
  if (recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC) < 0) {
    fail_errno("receive file descriptors");
  }

  std::vector<UniqueFd> fds;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights != nullptr && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
      fds.emplace_back(fd);
    }
  }
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) {
    fail(ErrorCode::kOutOfMemory, "too many open files to receive the buffer; raise `ulimit -n`");
  }
  if (fds.empty())
    fail(ErrorCode::kAborted, "the daemon refused the token for the buffer's memory");
  return fds;
}

}  // namespace commd
