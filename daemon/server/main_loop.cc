#include "daemon/server/main_loop.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>

#include <csignal>
#include <cstdlib>

#include "kernels/base/fail.h"

namespace commd::daemon {

UniqueFd catch_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  UniqueFd caught(signalfd(-1, &signals, SFD_CLOEXEC));
  if (!caught) fail_errno("watch for signals");
  return caught;
}

MainLoop::MainLoop(Registry& registry, const UniqueFd& signals, std::chrono::milliseconds drain,
                   Duties duties)
    : registry_(registry),
      signals_(signals),
      drain_(drain),
      duties_(std::move(duties)),
      stop_(eventfd(0, EFD_CLOEXEC)) {
  if (!stop_) fail_errno("create an eventfd");
  duties_.on_ready();
  thread_ = std::jthread([this](const std::stop_token& stop) {
    const int signal = tick_until([&] { return stop.stop_requested(); });
    duties_.on_stopping();
    if (signal == SIGTERM) drain_workers(stop);
    eventfd_write(stop_.get(), 1);
  });
}

int MainLoop::tick_until(const std::function<bool()>& done) {
  constexpr int kIdleIntervalMs = 100;
  // Under traffic, a rank's history would come round between two slower looks.
  constexpr int kBusyIntervalMs = 20;
  for (int interval_ms = kIdleIntervalMs; !done();) {
    pollfd watched{signals_.get(), POLLIN, 0};
    signalfd_siginfo signal{};
    if (poll(&watched, 1, interval_ms) > 0 && read(signals_.get(), &signal, sizeof signal) > 0 &&
        signal.ssi_signo != SIGHUP)
      return static_cast<int>(signal.ssi_signo);
    try {
      if (signal.ssi_signo == SIGHUP) duties_.on_hang_up();
      if (Clock::now() >= next_second_) {
        next_second_ = Clock::now() + std::chrono::seconds(1);
        duties_.every_second();
      }
      interval_ms = registry_.tick() ? kBusyIntervalMs : kIdleIntervalMs;
    } catch (const std::exception& error) {
      // Cleaning up could wait on the broken context for ever. Workers take this as they take a
      // kill.
      spdlog::critical("{}; exiting, so that a new daemon can take over", error.what());
      std::_Exit(EXIT_FAILURE);
    }
  }
  return 0;
}

void MainLoop::drain_workers(const std::stop_token& stop) {
  const Clock::time_point deadline = Clock::now() + drain_;
  const auto done = [&] {
    return stop.stop_requested() || registry_.count_in_use() == 0 || Clock::now() >= deadline;
  };
  if (done()) return;
  spdlog::info("draining: serving for up to {:g} s, until the workers leave; a second signal stops",
               std::chrono::duration<double>(drain_).count());
  tick_until(done);
  if (const std::int64_t left = registry_.count_in_use(); left > 0)
    spdlog::warn("leaving {} buffer(s) with workers to the next daemon", left);
}

}  // namespace commd::daemon
