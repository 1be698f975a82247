#include "daemon/relay/ports.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <map>

#include "commd/error.h"

namespace commd::daemon {
namespace {

struct Port {
  UniqueFd fd;  ///< A copy, since NCCL may close its own at any time and the number be reused.
  std::string address;
};

bool listens(int fd) {
  int accepts = 0;
  socklen_t size = sizeof accepts;
  return getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &accepts, &size) == 0 && accepts != 0;
}

std::map<ino_t, Port> find_ports() {
  std::map<ino_t, Port> ports;
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const std::string name = file.path().filename();
    int number = -1;
    std::from_chars(name.data(), name.data() + name.size(), number);
    if (!listens(number)) continue;
    UniqueFd fd(fcntl(number, F_DUPFD_CLOEXEC, 0));
    sockaddr_in6 address{};
    socklen_t length = sizeof address;
    struct stat info{};
    if (!listens(fd.get()) || fstat(fd.get(), &info) != 0 ||
        getsockname(fd.get(), reinterpret_cast<sockaddr*>(&address), &length) != 0 ||
        (address.sin6_family != AF_INET && address.sin6_family != AF_INET6))
      continue;
    const std::size_t telling = address.sin6_family == AF_INET
                                    ? offsetof(sockaddr_in, sin_zero)
                                    : offsetof(sockaddr_in6, sin6_scope_id);
    ports.emplace(info.st_ino, Port{std::move(fd), {reinterpret_cast<char*>(&address), telling}});
  }
  return ports;
}

/// This also ends a thread that waits there.
void close_port(const UniqueFd& fd) { shutdown(fd.get(), SHUT_RDWR); }

}  // namespace

Rendezvous::Rendezvous(const nccl::Library& library, int count) {
  try {
    while (std::ssize(ids_) < count) ids_.push_back(library.make_id());
  } catch (const Error&) {
    std::ranges::for_each(find_own(), close_port);
    throw;
  }
  if (count > 0) listeners_ = find_own();
}

Rendezvous::~Rendezvous() { std::ranges::for_each(listeners_, close_port); }

std::string Rendezvous::address() const {
  sockaddr_in6 address{};
  socklen_t length = sizeof address;
  if (listeners_.empty() ||
      getsockname(listeners_.front().get(), reinterpret_cast<sockaddr*>(&address), &length) != 0)
    throw Error(ErrorCode::kUnavailable,
                "NCCL has opened no port; unset the daemon's NCCL_COMM_ID");
  return {reinterpret_cast<char*>(&address), length};
}

/// An id holds the address that its thread listens on.
std::vector<UniqueFd> Rendezvous::find_own() const {
  std::vector<UniqueFd> own;
  for (auto& [inode, port] : find_ports()) {
    const std::string& address = port.address;
    if (std::ranges::any_of(ids_, [&](const nccl::UniqueId& id) {
          return !std::ranges::search(id.bytes, address).empty();
        }))
      own.push_back(std::move(port.fd));
  }
  return own;
}

PortSweep::PortSweep() {
  for (const auto& [inode, port] : find_ports()) earlier_.insert(inode);
}

PortSweep::~PortSweep() {
  for (const auto& [inode, port] : find_ports()) {
    if (!earlier_.contains(inode)) close_port(port.fd);
  }
}

}  // namespace commd::daemon
