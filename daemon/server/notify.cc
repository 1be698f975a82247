#include "daemon/server/notify.h"

#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstdlib>

#include "kernels/base/text.h"
#include "kernels/base/unique_fd.h"

namespace commd::daemon {

void notify_supervisor(std::string_view state) {
  const char* variable = std::getenv("NOTIFY_SOCKET");  // NOLINT(concurrency-mt-unsafe)
  if (variable == nullptr || *variable == '\0') return;
  const std::string_view path(variable);
  sockaddr_un address{AF_UNIX, {}};
  const std::size_t length = path.copy(address.sun_path, sizeof address.sun_path);
  if (path.starts_with('@')) address.sun_path[0] = '\0';  // An abstract name.
  const UniqueFd sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (length < path.size() || sendto(sender.get(), state.data(), state.size(), MSG_DONTWAIT,
                                     reinterpret_cast<const sockaddr*>(&address),
                                     offsetof(sockaddr_un, sun_path) + length) < 0) {
    spdlog::warn("cannot reach NOTIFY_SOCKET {}", quote(path));
  }
}

}  // namespace commd::daemon
