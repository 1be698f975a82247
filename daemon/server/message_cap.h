#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>

namespace commd::daemon {

/// No request is near this size.
inline constexpr int kMaxRequestBytes = 64 * 1024;
inline constexpr int kMaxCallsPerConnection = 32;

/// Follows a client's side of an HTTP/2 connection, and bounds the length that each gRPC message
/// claims. gRPC 1.51 buffers a whole message before it compares that with its limit. So one of
/// 128 KiB or more is made to claim a little less, which gRPC reads and refuses as too large.
class MessageCap {
 public:
  /// Edits the connection's next bytes. False if the client has too many messages open.
  bool filter(std::span<std::uint8_t> bytes);

 private:
  /// A flag, a length in four bytes from the highest, and a body.
  struct Message {
    int prefix_bytes = 0;
    std::uint32_t left = 0;  // Its true length, and then what is still to come.
    bool capped = false;
  };

  void begin_frame();
  void filter_data(std::span<std::uint8_t> bytes);

  std::size_t skipped_left_ = 24;  // The preface, padding, or a frame that has no data.
  std::size_t data_left_ = 0;
  bool awaits_padding_length_ = false;
  std::array<std::uint8_t, 9> header_{};
  std::size_t header_bytes_ = 0;
  std::uint32_t stream_ = 0;
  std::map<std::uint32_t, Message> open_;  // By stream.
};

}  // namespace commd::daemon
