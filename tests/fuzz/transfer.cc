// Whatever packets come on the descriptor socket, a token has its length and no descriptor leaks.
// The input is a run of packets, each a length, a number of descriptors and its bytes.
#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "commd/error.h"
#include "proto/ipc/fd_passing.h"

namespace commd {
namespace {

constexpr std::size_t kKernelMaxFds = 253;

void send_packet(int socket, std::span<const std::uint8_t> bytes, std::size_t fd_count) {
  const std::vector<int> fds(std::min(fd_count, kKernelMaxFds), STDERR_FILENO);
  iovec data{const_cast<std::uint8_t*>(bytes.data()), bytes.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kKernelMaxFds * sizeof(int))> control{};
  msghdr header{
      nullptr, 0, &data, 1, control.data(), fds.empty() ? 0 : CMSG_SPACE(fds.size() * sizeof(int)),
      0};
  if (cmsghdr* rights = CMSG_FIRSTHDR(&header)) {
    rights->cmsg_len = CMSG_LEN(fds.size() * sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), fds.data(), fds.size() * sizeof(int));
  }
  if (sendmsg(socket, &header, MSG_DONTWAIT) < 0) std::abort();
}

void feed(std::span<const std::uint8_t> input) {
  constexpr int kMaxPackets = 3;
  std::array<int, 2> fds{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds.data()) != 0) std::abort();
  const UniqueFd sender(fds[0]);
  const UniqueFd receiver(fds[1]);
  TransferReader reader;
  for (int packets = 0; packets < kMaxPackets && input.size() >= 2; ++packets) {
    const std::size_t length = std::min<std::size_t>(input[0], input.size() - 2);
    send_packet(sender.get(), input.subspan(2, length), input[1]);
    input = input.subspan(2 + length);
    try {
      if (!reader.read_packet(receiver.get())) std::abort();
    } catch (const Error&) {
      return;
    }
    if (!reader.token().empty() && reader.token().size() != kTokenBytes) std::abort();
  }
}

int count_open_files() {
  int count = 0;
  for (int fd = 0; fd < 800; ++fd) count += fcntl(fd, F_GETFD) >= 0 ? 1 : 0;
  return count;
}

}  // namespace
}  // namespace commd

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const int before = commd::count_open_files();
  commd::feed({data, size});
  if (commd::count_open_files() != before) std::abort();
  return 0;
}
