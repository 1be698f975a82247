#pragma once

#include <chrono>
#include <functional>
#include <thread>

#include "daemon/registry/registry.h"
#include "kernels/base/unique_fd.h"

namespace commd::daemon {

/// Must run before any thread starts. Returns a descriptor from which SIGTERM, SIGINT and SIGHUP
/// are read.
UniqueFd catch_signals();

/// The thread that ticks the registry and decides when the daemon stops: at once for SIGINT or a
/// second signal, and for SIGTERM when the workers have left or `drain` has passed.
class MainLoop {
 public:
  struct Duties {
    std::function<void()> on_ready;     ///< Once it is set up, and before any other duty.
    std::function<void()> on_stopping;  ///< At the first signal to stop.
    std::function<void()> on_hang_up;
    std::function<void()> every_second;
  };

  MainLoop(Registry& registry, const UniqueFd& signals, std::chrono::milliseconds drain,
           Duties duties);

  /// Readable when it is time to stop.
  [[nodiscard]] const UniqueFd& stop() const { return stop_; }

 private:
  /// Ticks until a signal to stop comes, which it returns, or `done`.
  int tick_until(const std::function<bool()>& done);
  void drain_workers(const std::stop_token& stop);

  Registry& registry_;
  const UniqueFd& signals_;
  std::chrono::milliseconds drain_;
  Duties duties_;
  Clock::time_point next_second_;
  UniqueFd stop_;
  std::jthread thread_;
};

}  // namespace commd::daemon
