#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "daemon/auth/tokens.h"
#include "daemon/config/config.h"
#include "kernels/base/unique_fd.h"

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
  /// Then it refuses new connections, but keeps the lock. If its files are deleted it makes them
  /// again, or returns if another daemon was quicker.
  void serve(const std::function<void(UniqueFd)>& on_connection, Tokens& tokens,
             const UniqueFd& stop);
  /// Whether the path is still this daemon's. Any thread may ask.
  [[nodiscard]] bool holds_lock() const;
  /// Whether an earlier daemon may have left workers, whatever became of its records.
  [[nodiscard]] bool may_have_orphans() const;
  /// Tells the next daemon. The mark is the lock file's size, which a full disk can change too.
  void note_workers(bool may_have_any) const;

 private:
  /// Makes whichever of the files are not there.
  void claim_path();
  /// False if another daemon has the path.
  bool mend();

  const std::string path_;
  const mode_t mode_;
  const std::optional<gid_t> group_;
  UniqueFd lock_;
  std::atomic<ino_t> lock_inode_ = 0;
  UniqueFd fd_socket_;
  UniqueFd grpc_socket_;
  std::string problem_;
};

}  // namespace commd::daemon
