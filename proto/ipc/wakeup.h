#pragma once

#include <poll.h>

#include <chrono>
#include <stop_token>
#include <vector>

#include "kernels/base/unique_fd.h"

namespace commd {

/// Lets other threads end one thread's wait for its sockets.
class Wakeup {
 public:
  Wakeup();

  /// Ends the current wait, or else the next.
  void notify() const;
  /// True if one of `watched` is ready.
  bool wait(std::vector<pollfd> watched, std::chrono::milliseconds timeout,
            const std::stop_token& stop);

 private:
  UniqueFd event_;
};

}  // namespace commd
