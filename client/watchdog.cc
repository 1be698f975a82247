#include "client/watchdog.h"

#include <fmt/core.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>

#include "kernels/core/fault_report.h"

namespace commd::client {

void log(std::string_view message) {
  static_cast<void>(std::fputs(fmt::format("commd: {}\n", message).c_str(), stderr));
}

Watchdog::Watchdog(std::string name, const RankMemory& memory, Lease& lease, OnFault on_fault,
                   std::function<bool()> on_destroyed)
    : name_(std::move(name)),
      memory_(memory),
      lease_(lease),
      on_fault_(on_fault),
      on_destroyed_(std::move(on_destroyed)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Watchdog::run(const std::stop_token& stop) {
  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  while (!stop.stop_requested()) {
    // A failed stream needs one wake for each operation that is queued on it.
    const bool releasing = memory_.waits_on_stream && fault_logged_;
    stopped.wait_for(lock, stop, std::chrono::milliseconds(releasing ? 1 : 20),
                     [] { return false; });
    try {
      look();
    } catch (const std::exception& error) {
      log(error.what());
    }
  }
}

void Watchdog::look() {
  StatusPage& status = memory_.status();
  const int rank = memory_.group.rank;
  // An inline buffer needs no daemon once it is mapped.
  if (!memory_.is_inline() && lease_.ended())
    status.report(Reporter::client(rank), {FaultKind::kDaemonLost});
  if (memory_.waits_on_stream) judge_stream_wait();
  if (status.aborted()) return handle_fault();
  const std::uint64_t late = load_shared(status.ranks[rank].late);
  if (std::exchange(late_logged_, late) != late) log(describe_lateness(status, name_, late));
}

void Watchdog::judge_stream_wait() {
  const Group& group = memory_.group;
  const Mailbox& mailbox = memory_.mailbox(group.rank);
  Waiter waiter{
      group.rank, group.world_size, std::uint64_t{load_shared(mailbox.completed)} + 1, {}};
  if (!mailbox.header.read(waiter.operation, waiter.signature)) return;
  const auto now = std::chrono::steady_clock::now();
  if (std::exchange(awaited_, waiter.operation) != waiter.operation) awaited_since_ = now;
  may_await_daemon(memory_.page.host(), waiter,
                   std::chrono::nanoseconds(now - awaited_since_).count());
}

void Watchdog::release_stream() {
  Mailbox& mailbox = memory_.mailbox(memory_.group.rank);
  const auto now = std::chrono::steady_clock::now();
  if (!fault_logged_) failed_at_ = now;
  const bool in_grace = now - failed_at_ < std::chrono::nanoseconds(SharedPage::kGraceNs);
  if (in_grace && memory_.page.host().is_running(load_shared(mailbox.completed) + 1)) return;
  store_shared(mailbox.wake, 1U);
}

void Watchdog::handle_fault() {
  constexpr int kSoftwareFailure = 70;
  const StatusPage& status = memory_.status();
  if (memory_.waits_on_stream) release_stream();
  if (!std::exchange(fault_logged_, true)) {
    if (const auto fault = read_fault(status, name_)) log(fault->what());
    // Not exit(): its handlers would wait for the GPU and for other threads.
    if (on_fault_ == OnFault::kExit) std::_Exit(kSoftwareFailure);
  }
  if (on_destroyed_ && load_shared(status.destroyed) != 0) {
    auto release =
        std::exchange(on_destroyed_, nullptr);  // So that it is not retried if it throws.
    if (!release()) on_destroyed_ = std::move(release);
  }
}

}  // namespace commd::client
