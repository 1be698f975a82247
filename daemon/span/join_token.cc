#include "daemon/span/join_token.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <filesystem>

#include "kernels/core/fail.h"
#include "kernels/core/text.h"

namespace commd::daemon {
namespace {

constexpr std::string_view kTokenPrefix = "commd1-";

/// An id holds the address that its thread listens on.
bool listens_for(int fd, const nccl::UniqueId& id) {
  int listens = 0;
  socklen_t size = sizeof listens;
  sockaddr_in6 address{};
  socklen_t length = sizeof address;
  if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0 ||
      getsockname(fd, reinterpret_cast<sockaddr*>(&address), &length) != 0 ||
      (address.sin6_family != AF_INET && address.sin6_family != AF_INET6))
    return false;
  const std::size_t telling = address.sin6_family == AF_INET
                                  ? offsetof(sockaddr_in, sin_zero)
                                  : offsetof(sockaddr_in6, sin6_scope_id);
  return memmem(id.bytes.data(), id.bytes.size(), &address, telling) != nullptr;
}

}  // namespace

std::string encode_token(const v1::JoinToken& token) {
  const std::string bytes = token.SerializeAsString();
  return std::string(kTokenPrefix) + to_hex(bytes) + fmt::format("{:016x}", digest(bytes));
}

v1::JoinToken decode_token(const std::string& text) {
  constexpr std::size_t kDigestLetters = 16;
  v1::JoinToken token;
  const std::size_t frame = kTokenPrefix.size() + kDigestLetters;
  const bool sound =
      text.size() > frame &&
      token.ParseFromString(from_hex(text.substr(kTokenPrefix.size(), text.size() - frame))) &&
      encode_token(token) == text && std::ranges::all_of(token.ids(), [](const std::string& id) {
        return id.size() == sizeof(nccl::UniqueId);
      });
  if (!sound) fail(kBad, "the join token is not one that a daemon made, or was not copied whole");
  return token;
}

nccl::UniqueId id_of(const v1::JoinToken& token, int index) {
  nccl::UniqueId id{};
  std::ranges::copy(token.ids(index), id.bytes.begin());
  return id;
}

Rendezvous::Rendezvous(const nccl::Library& library, int count) {
  try {
    while (std::ssize(ids_) < count) ids_.push_back(library.make_id());
  } catch (const Error&) {
    find_ports();
    close();
    throw;
  }
  find_ports();
}

/// Each is copied, since NCCL may close its own at any time, and the number could be reused.
void Rendezvous::find_ports() {
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const std::string name = file.path().filename();
    int fd = -1;
    std::from_chars(name.data(), name.data() + name.size(), fd);
    const bool is_copy = std::ranges::count(listeners_, fd, &UniqueFd::get) > 0;
    if (!is_copy && std::ranges::any_of(ids_, [&](const auto& id) { return listens_for(fd, id); }))
      listeners_.emplace_back(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  }
}

/// This also ends a thread that waits there.
void Rendezvous::close() {
  for (const UniqueFd& listener : listeners_) shutdown(listener.get(), SHUT_RDWR);
}

}  // namespace commd::daemon
