#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "client/memory/rank_memory.h"
#include "commd/error.h"

namespace commd::client {

/// Keeps what masks have done to a rank's steps until its caller has been told. Thread-safe.
class MaskWatch {
 public:
  MaskWatch(std::string name, RankMemory& memory, RankSet masked_ranks)
      : name_(std::move(name)), memory_(memory), known_(masked_ranks) {}

  /// Logs the ranks that have dropped out since the last look.
  void look();
  /// For ranks whose going the caller is about to ask for, or no longer is.
  void expect(RankSet ranks);
  [[nodiscard]] bool has_asked_to_leave() const { return includes(expected_, memory_.group.rank); }
  /// Why the work since this was last called may not be whole, if there is a reason.
  std::optional<Error> take_report();

 private:
  std::string name_;
  RankMemory& memory_;
  std::mutex mutex_;
  RankSet known_;
  RankSet unreported_ = 0;
  std::atomic<RankSet> expected_ = 0;
};

/// Why no operation of the rank can succeed, if that is so.
std::optional<Error> read_stop(const StatusPage& status, int rank, std::string_view buffer);

}  // namespace commd::client
