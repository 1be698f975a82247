#include "daemon/server/message_cap.h"

#include <algorithm>

namespace commd::daemon {
namespace {

std::uint32_t big_endian(std::span<const std::uint8_t> bytes) {
  std::uint32_t value = 0;
  for (const std::uint8_t byte : bytes) value = value << 8 | byte;
  return value;
}

}  // namespace

bool MessageCap::filter(std::span<std::uint8_t> bytes) {
  while (!bytes.empty()) {
    std::size_t used = 1;
    if (awaits_padding_length_) {
      awaits_padding_length_ = false;
      skipped_left_ = std::min<std::size_t>(bytes.front(), --data_left_);
      data_left_ -= skipped_left_;
    } else if (data_left_ > 0) {
      data_left_ -= used = std::min(data_left_, bytes.size());
      filter_data(bytes.first(used));
    } else if (skipped_left_ > 0) {
      skipped_left_ -= used = std::min(skipped_left_, bytes.size());
    } else {
      header_.at(header_bytes_++) = bytes.front();
      if (header_bytes_ == header_.size()) begin_frame();
    }
    bytes = bytes.subspan(used);
    // A client does not reset a stream that the daemon has ended, so its last message stays here.
    constexpr std::size_t kMostOpen = 32 * kMaxCallsPerConnection;
    if (open_.size() > kMostOpen) return false;
  }
  return true;
}

/// RFC 9113, sections 4.1 and 6.
void MessageCap::begin_frame() {
  constexpr std::uint8_t kData = 0;
  constexpr std::uint8_t kResetStream = 3;
  constexpr std::uint8_t kPadded = 8;
  header_bytes_ = 0;
  const std::uint32_t length = big_endian(std::span(header_).first(3));
  const std::uint8_t type = header_[3];
  stream_ = big_endian(std::span(header_).last(4)) & 0x7FFFFFFF;
  (type == kData ? data_left_ : skipped_left_) = length;
  awaits_padding_length_ = type == kData && length > 0 && (header_[4] & kPadded) != 0;
  if (type == kResetStream) open_.erase(stream_);
}

void MessageCap::filter_data(std::span<std::uint8_t> bytes) {
  constexpr std::array<std::uint8_t, 5> kCappedPrefix{0, 0, 1, 0xFF, 0xFF};
  constexpr int kPrefixBytes = kCappedPrefix.size();
  static_assert(kMaxRequestBytes < 0x1FFFF);
  while (!bytes.empty()) {
    Message& message = open_[stream_];
    std::size_t used = 1;
    if (message.prefix_bytes < kPrefixBytes) {
      std::uint8_t& byte = bytes.front();
      const int at = message.prefix_bytes++;
      if (at > 0) message.left = message.left << 8 | byte;
      message.capped = message.capped || (at > 0 && byte > kCappedPrefix.at(at));
      // The first byte would say that it is compressed, and then it could grow to any size.
      if (message.capped || at == 0) byte = kCappedPrefix.at(at);
    } else {
      used = std::min<std::size_t>(message.left, bytes.size());
      message.left -= used;
    }
    if (message.prefix_bytes == kPrefixBytes && message.left == 0) open_.erase(stream_);
    bytes = bytes.subspan(used);
  }
}

}  // namespace commd::daemon
