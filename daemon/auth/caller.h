#pragma once

#include <sys/types.h>

#include <string>

namespace commd::daemon {

/// The process at the other end of a connection, as the kernel tells it.
struct Caller {
  uid_t uid = 0;
  pid_t pid = 0;  ///< 0 if it is outside the daemon's PID namespace.

  static Caller of_socket(int fd);
  /// "uid 1000 (pid 912)"
  [[nodiscard]] std::string label() const;
};

}  // namespace commd::daemon
