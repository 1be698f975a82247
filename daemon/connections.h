#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <mutex>

#include "daemon/caller.h"

namespace commd::daemon {

/// The gRPC connections of each uid. Thread-safe.
class Connections {
 public:
  explicit Connections(std::int64_t limit_per_uid) : limit_(limit_per_uid) {}

  /// False if the socket should just be closed. A few past the limit are let in, to be told why.
  bool add(int fd);
  /// Who is at the other end. Throws kOutOfMemory if the connection came past their limit.
  Caller identify(int fd);

 private:
  struct Open {
    ino_t inode;  // gRPC closes a socket when it likes, so this tells whether a number still means
                  // it.
    bool excess;
  };

  std::int64_t limit_;
  std::mutex mutex_;
  std::map<uid_t, std::map<int, Open>> open_;
};

}  // namespace commd::daemon
