#pragma once

#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>

#include "client/control/connection.h"
#include "kernels/base/clock.h"
#include "proto/ipc/wakeup.h"

namespace commd::client {

/// A rank's Attach stream. A thread reads it, so that every wait on it can have a deadline.
class Lease {
 public:
  explicit Lease(const std::string& socket_path);
  /// Unless leave() came first, the daemon takes this for the rank's death.
  ~Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  void send(const v1::AttachRequest& request);
  /// Empty if the lease ends, the deadline passes or a stop is requested first.
  std::optional<v1::AttachResponse> receive(Clock::time_point deadline,
                                            const std::stop_token& stop = {});

  /// Sends `request` and returns the answer, or throws the daemon's error.
  v1::AttachResponse exchange(const v1::AttachRequest& request, Clock::time_point deadline);

  /// Says goodbye, and waits briefly for the daemon to act on it.
  void leave();

  /// Whether there is nothing more to receive.
  [[nodiscard]] bool ended();

 private:
  void read();

  Connection connection_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::AttachRequest, v1::AttachResponse>> stream_;
  std::mutex mutex_;
  Wakeup news_;
  std::deque<v1::AttachResponse> answers_;
  std::optional<grpc::Status> status_;
  std::optional<Clock::time_point> last_words_until_;
  std::jthread reader_;
};

}  // namespace commd::client
