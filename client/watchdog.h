#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <thread>

#include "client/lease.h"
#include "client/rank_memory.h"
#include "commd/commd.h"

namespace commd::client {

void log(std::string_view message);

/// A thread that watches a rank's buffer. It logs faults and lateness, notices a lost daemon, and
/// gives a stream that waits for the daemon the deadline that CUDA does not.
class Watchdog {
 public:
  /// `on_destroyed` is called from that thread until it returns true.
  Watchdog(std::string name, const RankMemory& memory, Lease& lease, OnFault on_fault,
           std::function<bool()> on_destroyed);

 private:
  void run(const std::stop_token& stop);
  void look();
  void judge_stream_wait();
  void release_stream();
  void handle_fault();

  std::string name_;
  const RankMemory& memory_;
  Lease& lease_;
  OnFault on_fault_;
  std::function<bool()> on_destroyed_;
  bool fault_logged_ = false;
  std::uint64_t late_logged_ = 0;
  std::uint64_t awaited_ = 0;
  std::chrono::steady_clock::time_point awaited_since_;
  std::chrono::steady_clock::time_point failed_at_;
  std::jthread thread_;
};

}  // namespace commd::client
