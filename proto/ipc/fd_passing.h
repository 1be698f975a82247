// gRPC cannot carry file descriptors, so they cross the daemon's second socket. The worker opens a
// connection and sends a token, with the descriptors that it hands back, if any. The daemon answers
// with those that the token stands for, if any, or hangs up if the token is not valid.
//
// Either way a transfer is a run of packets. Each holds one byte, which is 1 if more follow, then
// the token if it is the worker's, and up to kFdsPerPacket descriptors.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/base/unique_fd.h"

namespace commd {

inline constexpr std::size_t kTokenBytes = 16;
inline constexpr std::size_t kFdsPerPacket = 250;

/// Never blocks.
void send_transfer(int socket, std::string_view token, std::span<const int> fds);

/// Collects one transfer from a peer that is not trusted.
class TransferReader {
 public:
  /// Reads a packet if there is one. Throws if it is malformed, or if the peer has hung up. The
  /// caller must bound the number of descriptors between calls.
  bool read_packet(int socket);

  [[nodiscard]] bool is_complete() const { return complete_; }
  /// Known after the first packet. Empty in the daemon's answer.
  [[nodiscard]] const std::string& token() const { return token_; }
  [[nodiscard]] std::vector<UniqueFd>& fds() { return fds_; }

 private:
  bool begun_ = false;
  bool complete_ = false;
  std::string token_;
  std::vector<UniqueFd> fds_;
};

/// The worker's side.
std::vector<UniqueFd> redeem_token(const std::string& socket_path, const std::string& token,
                                   std::span<const int> handed_back = {});

}  // namespace commd
