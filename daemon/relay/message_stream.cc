#include "daemon/relay/message_stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <cstring>

namespace commd::daemon {

MessageStream::MessageStream(UniqueFd socket, std::size_t most_bytes, Clock::duration patience)
    : socket_(std::move(socket)), most_bytes_(most_bytes), patience_(patience) {
  const int on = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

pollfd MessageStream::watched() const {
  const bool writes = !out_.empty() || !next_.empty();
  return {socket_.get(), static_cast<std::int16_t>(writes ? POLLIN | POLLOUT : POLLIN), 0};
}

bool MessageStream::exchange(google::protobuf::MessageLite& latest) {
  // Time for which this process was itself stopped is not the peer's silence.
  const Clock::time_point now = Clock::now();
  silence_ += std::min<Clock::duration>(now - std::exchange(looked_, now), 2 * kHeartbeat);
  write();
  std::array<char, 16384> bytes;
  const ssize_t count = recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count > 0) in_.append(bytes.data(), count);
  has_ended_ |= count == 0 || (count < 0 && errno != EAGAIN);
  bool has_news = false;
  for (std::uint32_t length = 0; !has_ended_ && in_.size() >= sizeof length;) {
    std::memcpy(&length, in_.data(), sizeof length);
    has_ended_ = length > most_bytes_;
    if (has_ended_ || in_.size() < sizeof length + length) break;
    has_ended_ =
        length > 0 && !latest.ParseFromArray(&in_[sizeof length], static_cast<int>(length));
    has_news |= length > 0;
    silence_ = {};
    in_.erase(0, sizeof length + length);
  }
  return has_news && !has_ended_;
}

/// It leaves errors to the next read, which first gets all that the peer has sent.
void MessageStream::write() {
  if (out_.empty() && (!next_.empty() || looked_ - sent_ >= kHeartbeat)) {
    const auto length = static_cast<std::uint32_t>(next_.size());
    out_.assign(reinterpret_cast<const char*>(&length), sizeof length) += std::exchange(next_, {});
    sent_ = looked_;
  }
  if (out_.empty()) return;
  const ssize_t count =
      ::send(socket_.get(), out_.data(), out_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count > 0) out_.erase(0, count);
}

std::optional<std::string_view> MessageStream::trouble() const {
  if (has_ended_) return "has gone, or the link to it is cut";
  if (silence_ >= patience_) return "does not answer, so it has stalled or the link to it is cut";
  return std::nullopt;
}

}  // namespace commd::daemon
