#include "proto/ipc/sockets.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cstdlib>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd {
namespace {

sockaddr_un address_of(const std::string& path) {
  sockaddr_un address{AF_UNIX, {}};
  if (path.empty() || path.size() >= sizeof address.sun_path ||
      path.find('\0') != std::string::npos) {
    fail_invalid("socket path {} has {} bytes; it needs 1 to {}, with no NUL", quote(path),
                 path.size(), sizeof address.sun_path - 1);
  }
  path.copy(address.sun_path, path.size());
  return address;
}

UniqueFd open_socket(int type) {
  UniqueFd fd(socket(AF_UNIX, type | SOCK_CLOEXEC, 0));
  if (!fd) fail_errno("open a socket");
  return fd;
}

}  // namespace

std::string default_socket_path() {
  const char* path = std::getenv("COMMD_SOCKET");  // NOLINT(concurrency-mt-unsafe)
  return path != nullptr && *path != '\0' ? path : "/run/commd/commd.sock";
}

void check_socket_path(const std::string& path) { address_of(path); }

UniqueFd bind_to(const std::string& path, int type) {
  const sockaddr_un address = address_of(path);
  UniqueFd fd = open_socket(type | SOCK_NONBLOCK);
  if (bind(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    const int number = errno;
    fail_errno("listen on " + quote(path), number);
  }
  return fd;
}

ino_t socket_inode(int fd) {
  struct stat info{};
  return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

UniqueFd connect_to(const std::string& path, int type) {
  const sockaddr_un address = address_of(path);
  UniqueFd fd = open_socket(type | SOCK_NONBLOCK);
  if (connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    if (errno == EACCES) {
      fail(ErrorCode::kPermissionDenied,
           "uid {} may not connect to {}; see the daemon's socket_mode and socket_group", geteuid(),
           quote(path));
    }
    const std::string reason = std::generic_category().message(errno);
    fail(ErrorCode::kUnavailable,
         "cannot reach a daemon at {}: {}; start commd, or point COMMD_SOCKET at its socket",
         quote(path), reason);
  }
  return fd;
}

}  // namespace commd
