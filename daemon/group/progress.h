#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <vector>

#include "commd/v1/buffer.pb.h"
#include "proto/ipc/shared_page.h"

namespace commd::daemon {

/// The durations of the operations that the daemon happened to see.
struct Latencies {
  static constexpr std::array kBoundsS{5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4,
                                       5e-4, 1e-3, 1e-2, 1e-1, 1.0,  10.0};

  std::array<std::uint64_t, kBoundsS.size() + 1> counts{};
  double sum_s = 0;
};

/// How far a group's ranks have got, from looking at their gates now and then.
class Progress {
 public:
  struct Rank {
    std::uint64_t operation = 0;
    std::uint64_t input_bytes = 0;
    bool inside = false;
    std::chrono::steady_clock::time_point moved{};  ///< When `operation` was last seen to change.
    std::uint64_t timed = 0;                        ///< The last operation in the latencies.
  };

  Progress(const SharedPage& page, int world_size) : page_(page), ranks_(world_size) {}

  void look();
  /// The ranks count from 0 again.
  void restart() { ranks_.assign(ranks_.size(), {}); }

  [[nodiscard]] const Rank& rank(int index) const { return ranks_.at(index); }
  [[nodiscard]] const Latencies& latencies() const { return latencies_; }
  /// Those of `members` for which another has waited a second or more.
  [[nodiscard]] RankSet late(RankSet members) const;
  void add_trails(v1::Dump& dump) const;

 private:
  void time_operations(int index);

  const SharedPage& page_;
  std::vector<Rank> ranks_;
  Latencies latencies_;
};

}  // namespace commd::daemon
