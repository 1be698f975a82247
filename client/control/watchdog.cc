#include "client/control/watchdog.h"

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>

#include "client/process/log.h"
#include "kernels/base/text.h"
#include "kernels/core/fault_report.h"
#include "proto/ipc/presence.h"

namespace commd::client {

Watchdog::Watchdog(std::string name, RankMemory& memory, MaskWatch& rank_mask,
                   const Settings& settings)
    : name_(std::move(name)),
      memory_(memory),
      mask_watch_(rank_mask),
      settings_(settings),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Watchdog::forget_fault() {
  const std::lock_guard lock(mutex_);
  fault_logged_ = false;
  has_failed_call_ = false;
  awaited_ = 0;
}

void Watchdog::wake() {
  const std::lock_guard lock(news_mutex_);
  has_news_ = true;
  woken_.notify_one();
}

void Watchdog::run(const std::stop_token& stop) {
  using namespace std::chrono_literals;
  // A GPU's graph replays make no call that could wake this.
  const bool polls = memory_.platform.backend() != v1::BACKEND_HOST;
  for (bool releasing = false; !stop.stop_requested();) {
    {
      std::unique_lock lock(news_mutex_);
      const std::chrono::milliseconds nap = releasing ? 1ms : polls || daemon_away_ ? 20ms : 1h;
      woken_.wait_for(lock, stop, nap, [&] { return has_news_; });
      has_news_ = false;
    }
    const std::lock_guard lock(mutex_);
    try {
      look();
    } catch (const std::exception& error) {
      log(error.what());
    }
    // A failed stream needs one wake for each operation that is queued on it.
    releasing = memory_.waits_on_stream && fault_logged_;
  }
}

void Watchdog::look() {
  StatusPage& status = memory_.status();
  const Group& group = memory_.group;
  if (daemon_away_ && !status.stops(group.rank)) {
    const RankSet dead =
        find_dead(memory_.page_fd.fd().get(), memory_.page.host(), first_ranks(group.world_size));
    status.lose(Reporter::client(group.rank), dead, group.world_size, memory_.shape.mask_lost);
  }
  if (memory_.waits_on_stream) judge_stream_wait();
  if (memory_.shape.elastic) {
    status.apply_mask_request(group.rank);
    mask_watch_.look();
  }
  if (status.stops(group.rank)) handle_fault();
  const std::uint64_t late = load_sys(memory_.own_status().late);
  // A wait whose late ranks have just been masked misses nobody, and is about to end.
  const std::uint64_t logged = std::exchange(late_logged_, late);
  if (late != logged && late != (logged & ~std::uint64_t{first_ranks(kMaxRanks)}) && late != 0 &&
      !status.aborted())
    log(describe_lateness(status, name_, late));
  memory_.publish_memory_in_use();
}

void Watchdog::judge_stream_wait() {
  const Group& group = memory_.group;
  const Mailbox& mailbox = memory_.mailbox();
  Waiter waiter{group.rank, group.world_size, std::uint64_t{load_sys(mailbox.completed)} + 1, {}};
  if (!mailbox.header.read(waiter.operation, waiter.signature)) return;
  const auto now = std::chrono::steady_clock::now();
  if (std::exchange(awaited_, waiter.operation) != waiter.operation) awaited_since_ = now;
  may_await_daemon(memory_.page.host(), waiter,
                   std::chrono::nanoseconds(now - awaited_since_).count());
}

void Watchdog::release_stream() {
  Mailbox& mailbox = memory_.mailbox();
  const auto now = std::chrono::steady_clock::now();
  if (!fault_logged_) failed_at_ = now;
  const bool in_grace = now - failed_at_ < std::chrono::nanoseconds(SharedPage::kGraceNs);
  if (in_grace && memory_.page.host().is_running(load_sys(mailbox.completed) + 1)) return;
  store_sys(mailbox.wake, 1U);
}

void Watchdog::handle_fault() {
  constexpr int kSoftwareFailure = 70;
  const StatusPage& status = memory_.status();
  if (memory_.waits_on_stream) release_stream();
  const bool is_news = !std::exchange(fault_logged_, true);
  const bool is_masked = status.has_masked(memory_.group.rank);
  if (is_masked && mask_watch_.has_asked_to_leave()) return;
  const bool exits = settings_.on_fault == OnFault::kExit && !(is_masked && settings_.shrinks) &&
                     has_failed_operation();
  if (!is_news && !exits) return;
  if (const auto fault = read_stop(status, memory_.group.rank, name_)) log(fault->what());
  // Not exit(): its handlers would wait for the GPU and for other threads.
  if (exits) std::_Exit(kSoftwareFailure);
}

/// A peer that has gone may only have finished its work, and then this rank has too. A rank that
/// gave up its own call has been told by that.
bool Watchdog::has_failed_operation() const {
  const FaultKind kind = fault_kind(memory_.status());
  if (kind == FaultKind::kInterrupted &&
      fault_culprits(memory_.status()) == only(memory_.group.rank))
    return false;
  if (kind != FaultKind::kRankLost || has_failed_call_) return true;
  return GateState{load_sys(memory_.page.host().gates[memory_.group.rank].state)}.failed();
}

}  // namespace commd::client
