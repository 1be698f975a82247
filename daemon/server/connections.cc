#include "daemon/server/connections.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <optional>
#include <vector>

#include "daemon/server/message_cap.h"
#include "kernels/base/fail.h"

namespace commd::daemon {
namespace {

constexpr int kFdsPerConnection = 3;

}  // namespace

/// A socket, and the bytes that it had no room for yet.
struct Connections::End {
  UniqueFd socket;
  std::vector<std::uint8_t> unsent{};
  std::uint32_t watched = 0;

  /// If the reader has gone, the bytes are dropped. What it sent before may still be there to read.
  void send_rest(std::span<const std::uint8_t> bytes) {
    ssize_t sent = send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0) sent = errno == EAGAIN || errno == EINTR ? 0 : std::ssize(bytes);
    unsent = std::vector(bytes.begin() + sent, bytes.end());
  }

  /// False once this has no more to send.
  bool pass_to(End& to, MessageCap* cap) const {
    if (!to.unsent.empty()) to.send_rest(to.unsent);
    if (!to.unsent.empty()) return true;
    std::array<std::uint8_t, 32 * 1024> room;  // NOLINT(*-member-init)
    const ssize_t count = recv(socket.get(), room.data(), room.size(), 0);
    if (count <= 0) return count < 0 && (errno == EAGAIN || errno == EINTR);
    const std::span bytes = std::span(room).first(count);
    if (cap != nullptr && !cap->filter(bytes)) return false;
    to.send_rest(bytes);
    return true;
  }
};

struct Connections::Link {
  std::uint64_t id;
  Caller caller;
  End client;
  End server;
  int grpc_fd;
  std::optional<Error> refusal;
  Allowance::Hold descriptors;
  MessageCap cap{};
};

Connections::Connections(const Config& config, Allowance& descriptors)
    : descriptors_(descriptors),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      stop_(eventfd(0, EFD_CLOEXEC)) {
  epoll_event event{EPOLLIN, {}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, stop_.get(), &event) != 0)
    fail_errno("watch connections");
  configure(config);
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

Connections::~Connections() {
  thread_.request_stop();
  eventfd_write(stop_.get(), 1);
}

void Connections::configure(const Config& config) {
  const std::lock_guard lock(mutex_);
  limit_per_uid_ = config.limits.connections_per_uid;
  admin_uids_ = config.admin_uids;
}

void Connections::require_room(uid_t uid, const Counts& counts) const {
  if (counts.admitted >= limit_per_uid_) {
    fail(ErrorCode::kOutOfMemory,
         "uid {} has {} connections, which is the limit; close some, or raise "
         "limits.connections_per_uid",
         uid, limit_per_uid_);
  }
  descriptors_.require(uid, kFdsPerConnection, admin_uids_.contains(uid));
}

UniqueFd Connections::add(UniqueFd client) {
  const Caller caller = Caller::of_socket(client.get());
  const std::lock_guard lock(mutex_);
  remove_closed();
  Counts& counts = counts_[caller.uid];
  std::optional<Error> refusal;
  try {
    require_room(caller.uid, counts);
  } catch (const Error& error) {
    refusal = error;
  }
  const std::int64_t most_excess = std::clamp<std::int64_t>(descriptors_for_clients() / 64, 2, 64);
  std::array<int, 2> pair{};
  if ((refusal && counts.excess >= most_excess) ||
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair.data()) != 0)
    return {};
  ++(refusal ? counts.excess : counts.admitted);
  const std::uint64_t id = id_of_fd_[pair[1]] = ++last_id_;
  links_[id] = std::make_shared<Link>(
      Link{id, caller, End{std::move(client)}, End{UniqueFd(pair[0])}, pair[1], refusal,
           descriptors_.hold(caller.uid, refusal ? 0 : kFdsPerConnection)});
  watch(*links_[id], EPOLL_CTL_ADD);
  return UniqueFd(pair[1]);
}

Connections::Peer Connections::identify(int fd, bool is_change) {
  const std::lock_guard lock(mutex_);
  const auto found = id_of_fd_.find(fd);
  if (found == id_of_fd_.end()) fail(ErrorCode::kAborted, "the caller has hung up");
  const std::shared_ptr<Link>& link = links_.at(found->second);
  if (link->refusal && !is_change) throw Error(*link->refusal);
  return {link->caller, admin_uids_.contains(link->caller.uid), [weak = std::weak_ptr(link)] {
            const std::shared_ptr<Link> open = weak.lock();
            pollfd socket{open ? open->client.socket.get() : -1, POLLRDHUP, 0};
            return !open || poll(&socket, 1, 0) > 0;
          }};
}

void Connections::hang_up_all() {
  const std::lock_guard lock(mutex_);
  while (!links_.empty()) remove(*links_.begin()->second);
}

/// An end is read only while the other has room.
void Connections::watch(Link& link, int operation) const {
  for (const auto& [end, other] :
       {std::pair(&link.client, &link.server), std::pair(&link.server, &link.client)}) {
    const std::uint32_t wanted =
        (other->unsent.empty() ? EPOLLIN : 0U) | (end->unsent.empty() ? 0U : EPOLLOUT);
    epoll_event event{wanted, {.u64 = link.id}};
    if (std::exchange(end->watched, wanted) != wanted)
      epoll_ctl(epoll_.get(), operation, end->socket.get(), &event);
  }
}

void Connections::remove(const Link& link) {
  Counts& counts = counts_[link.caller.uid];
  --(link.refusal ? counts.excess : counts.admitted);
  if (counts.admitted + counts.excess == 0) counts_.erase(link.caller.uid);
  if (const auto found = id_of_fd_.find(link.grpc_fd);
      found != id_of_fd_.end() && found->second == link.id)
    id_of_fd_.erase(found);
  links_.erase(std::uint64_t{link.id});
}

std::span<epoll_event> Connections::wait(std::span<epoll_event> room, int timeout_ms) const {
  const int count =
      epoll_wait(epoll_.get(), room.data(), static_cast<int>(room.size()), timeout_ms);
  return room.first(std::max(count, 0));
}

/// True if a link that has a closed end is left, since that end's last bytes are still to pass.
bool Connections::pass_bytes(std::span<const epoll_event> events) {
  bool is_any_closing = false;
  for (const epoll_event& event : events) {
    const auto found = links_.find(std::uint64_t{event.data.u64});
    if (found == links_.end()) continue;
    Link& link = *found->second;
    const bool is_closing = (event.events & (EPOLLHUP | EPOLLERR)) != 0;
    const bool has_more =
        link.client.pass_to(link.server, &link.cap) && link.server.pass_to(link.client, nullptr);
    // With one end closed, it is not worth waiting for the other to make room.
    const bool is_stuck = is_closing && !(link.client.unsent.empty() && link.server.unsent.empty());
    if (has_more && !is_stuck) {
      watch(link, EPOLL_CTL_MOD);
      is_any_closing |= is_closing;
    } else {
      remove(link);
    }
  }
  return is_any_closing;
}

/// A client may close one connection and open the next before the thread has run. The closed one
/// must not count against its limits.
void Connections::remove_closed() {
  std::vector<epoll_event> room(2 * links_.size() + 1);
  while (pass_bytes(wait(room, 0))) {
  }
}

void Connections::run(const std::stop_token& stop) {
  std::array<epoll_event, 64> room{};
  while (!stop.stop_requested()) {
    const std::span events = wait(room, -1);
    const std::lock_guard lock(mutex_);
    pass_bytes(events);
  }
}

}  // namespace commd::daemon
