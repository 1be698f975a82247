#pragma once

#include <functional>
#include <string>

#include "daemon/config.h"
#include "daemon/tokens.h"
#include "proto/ipc/unique_fd.h"

namespace commd::daemon {

/// Owns the daemon's socket path: the lock that keeps a second daemon off it, and both sockets.
class Listener {
 public:
  /// Throws kConflict if another daemon has the path.
  explicit Listener(const Config& config);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  /// Hands each gRPC connection to `on_connection`, and redeems tokens, until `stop` is readable.
  /// Then it refuses new connections, but keeps the lock.
  void serve(const std::function<void(UniqueFd)>& on_connection, Tokens& tokens,
             const UniqueFd& stop);

 private:
  std::string path_;
  UniqueFd lock_;
  UniqueFd fd_socket_;  // First, so that it is there for whoever finds the other.
  UniqueFd grpc_socket_;
};

}  // namespace commd::daemon
