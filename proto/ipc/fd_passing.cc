#include "proto/ipc/fd_passing.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/base/fail.h"
#include "kernels/base/interruption.h"
#include "proto/ipc/sockets.h"

namespace commd {
namespace {

struct Packet {
  std::array<char, 1 + kTokenBytes> bytes{};
  iovec data{bytes.data(), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kFdsPerPacket * sizeof(int))> control{};
  msghdr header{nullptr, 0, &data, 1, control.data(), control.size(), 0};
};

[[noreturn]] void fail_io(std::string_view action) {
  if (errno == EPIPE || errno == ECONNRESET) {
    fail(ErrorCode::kUnavailable, "cannot {}: the other side hung up", action);
  }
  fail_errno(action);
}

}  // namespace

void send_transfer(int socket, std::string_view token, std::span<const int> fds) {
  do {
    const std::span<const int> batch = fds.first(std::min(fds.size(), kFdsPerPacket));
    fds = fds.subspan(batch.size());
    Packet packet;
    packet.bytes[0] = fds.empty() ? 0 : 1;
    packet.data.iov_len = 1 + token.copy(&packet.bytes[1], kTokenBytes);
    packet.header.msg_controllen = batch.empty() ? 0 : CMSG_SPACE(batch.size_bytes());
    if (cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
      rights->cmsg_len = CMSG_LEN(batch.size_bytes());
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(rights), batch.data(), batch.size_bytes());
    }
    if (sendmsg(socket, &packet.header, MSG_NOSIGNAL | MSG_DONTWAIT) < 0) {
      fail_io("send file descriptors");
    }
  } while (!fds.empty());
}

bool TransferReader::read_packet(int socket) {
  Packet packet;
  const ssize_t length = recvmsg(socket, &packet.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
  if (length < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (length < 0) fail_io("receive file descriptors");

  // Owned first, so that none leaks if the packet is refused.
  const std::size_t had = fds_.size();
  for (cmsghdr* part = CMSG_FIRSTHDR(&packet.header); part != nullptr;
       part = CMSG_NXTHDR(&packet.header, part)) {
    if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
    for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(part) + at, sizeof fd);
      fds_.emplace_back(fd);
    }
  }
  if (length == 0) fail(ErrorCode::kUnavailable, "a transfer of file descriptors was cut off");
  if ((packet.header.msg_flags & MSG_CTRUNC) != 0) {
    fail(ErrorCode::kOutOfMemory, "too many open files to receive the buffer; raise `ulimit -n`");
  }
  const std::string token(&packet.bytes[1], length - 1);
  const bool more = packet.bytes[0] == 1;
  if ((packet.header.msg_flags & MSG_TRUNC) != 0 || complete_ || (begun_ && token != token_) ||
      (!token.empty() && token.size() != kTokenBytes) ||
      (more ? fds_.size() == had : packet.bytes[0] != 0)) {
    fail_invalid("a packet of file descriptors is malformed");
  }
  begun_ = true;
  complete_ = !more;
  token_ = token;
  return true;
}

std::vector<UniqueFd> redeem_token(const std::string& socket_path, const std::string& token,
                                   std::span<const int> handed_back) {
  constexpr int kTimeoutSeconds = 10;
  const UniqueFd socket = connect_to(fd_socket_path(socket_path), SOCK_SEQPACKET);
  send_transfer(socket.get(), token, handed_back);
  TransferReader answer;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(kTimeoutSeconds);
  while (!answer.is_complete()) {
    pollfd readable{socket.get(), POLLIN, 0};
    poll(&readable, 1, static_cast<int>(Interruption::kInterval.count()));
    if (answer.read_packet(socket.get())) continue;
    Interruption::check();
    if (std::chrono::steady_clock::now() > deadline)
      fail(ErrorCode::kUnavailable, "the daemon sent no file descriptors in {} s", kTimeoutSeconds);
  }
  return std::move(answer.fds());
}

}  // namespace commd
