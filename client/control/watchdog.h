#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "client/control/mask_watch.h"
#include "client/process/settings.h"

namespace commd::client {

/// A thread that watches a rank's buffer. It logs faults and lateness, and gives a stream that
/// waits for the daemon the deadline that CUDA does not. It never calls into CUDA, which could
/// block it.
class Watchdog {
 public:
  Watchdog(std::string name, RankMemory& memory, MaskWatch& rank_mask, const Settings& settings);

  /// Meanwhile no lease tells of a peer's death, so this looks for itself.
  void set_daemon_away(bool away) {
    daemon_away_ = away;
    wake();
  }
  [[nodiscard]] bool is_daemon_away() const { return daemon_away_; }
  /// For a call that was refused, or cut short, because the buffer has failed.
  void note_failed_call() {
    if (!has_failed_call_.exchange(true)) wake();
  }
  /// On the host it looks only when there may be news: from the daemon, or from a call that waits.
  void wake();
  /// For a reset, while no operation is queued.
  void forget_fault();

 private:
  void run(const std::stop_token& stop);
  void look();
  void judge_stream_wait();
  void release_stream();
  void handle_fault();
  [[nodiscard]] bool has_failed_operation() const;

  std::string name_;
  RankMemory& memory_;
  MaskWatch& mask_watch_;
  Settings settings_;
  std::atomic<bool> daemon_away_ = false;
  std::atomic<bool> has_failed_call_ = false;
  std::mutex news_mutex_;
  std::condition_variable_any woken_;
  bool has_news_ = true;
  std::mutex mutex_;
  bool fault_logged_ = false;
  std::uint64_t late_logged_ = 0;
  std::uint64_t awaited_ = 0;
  std::chrono::steady_clock::time_point awaited_since_;
  std::chrono::steady_clock::time_point failed_at_;
  std::jthread thread_;
};

}  // namespace commd::client
