#pragma once

#include <google/protobuf/message_lite.h>
#include <poll.h>

#include <optional>
#include <string>

#include "kernels/base/clock.h"
#include "kernels/base/unique_fd.h"

namespace commd::daemon {

/// The messages of nodes.proto on a TCP socket, each after its length. It never blocks, and holds
/// at most two messages for a peer that does not read.
class MessageStream {
 public:
  /// Its owner calls exchange() at least this often.
  static constexpr std::chrono::milliseconds kHeartbeat{100};

  /// A message of over `most_bytes` ends it. It is silent after `patience` with none.
  MessageStream(UniqueFd socket, std::size_t most_bytes, Clock::duration patience);

  [[nodiscard]] pollfd watched() const;
  /// In place of any that it has not begun to send.
  void send(const std::string& message) { next_ = message; }
  /// Moves what bytes it can. True if `latest` has a new message.
  bool exchange(google::protobuf::MessageLite& latest);
  /// If the peer has gone or is silent, words for that.
  [[nodiscard]] std::optional<std::string_view> trouble() const;

 private:
  void write();

  UniqueFd socket_;
  std::size_t most_bytes_;
  Clock::duration patience_;
  std::string in_;
  std::string out_;
  std::string next_;
  bool has_ended_ = false;
  Clock::duration silence_{};
  Clock::time_point looked_ = Clock::now();
  Clock::time_point sent_ = looked_;
};

}  // namespace commd::daemon
