#pragma once

#include <chrono>
#include <functional>
#include <thread>

#include "daemon/registry.h"
#include "proto/ipc/unique_fd.h"

namespace commd::daemon {

/// Must run before any thread starts. Returns a descriptor from which SIGTERM and SIGINT are read.
UniqueFd catch_stop_signals();

/// The thread that ticks the registry and decides when the daemon stops: at once for SIGINT or a
/// second signal, and for SIGTERM when the workers have left or `drain` has passed.
class Housekeeper {
 public:
  /// `on_stopping` runs at the first signal.
  Housekeeper(Registry& registry, const UniqueFd& signals, std::chrono::milliseconds drain,
              std::function<void()> on_stopping);

  /// Readable when it is time to stop.
  [[nodiscard]] const UniqueFd& stop() const { return stop_; }

 private:
  /// Ticks until a signal comes, which it returns, or `done`.
  int tick_until(const std::function<bool()>& done);
  void drain_workers(const std::stop_token& stop);

  Registry& registry_;
  const UniqueFd& signals_;
  std::chrono::milliseconds drain_;
  UniqueFd stop_;
  std::jthread thread_;
};

}  // namespace commd::daemon
