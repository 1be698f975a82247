#pragma once

#include <array>
#include <cstdint>

#include "commd/v1/buffer.pb.h"
#include "proto/ipc/shared_page.h"

namespace commd::daemon {

/// The durations of operations, on each rank.
struct Latencies {
  static constexpr std::array kBoundsS{5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4,
                                       5e-4, 1e-3, 1e-2, 1e-1, 1.0,  10.0};

  std::array<std::uint64_t, kBoundsS.size() + 1> counts{};
  double sum_s = 0;
};

/// How long a group's operations took, and whom they waited for, from the ranks' histories.
///
/// An operation ends on all ranks at much the same time. So the rank that spent least time in it
/// came last, and what the others spent beyond that was waiting. That compares only durations, and
/// so needs no clock that the GPUs share.
class Timings {
 public:
  Timings(const SharedPage& page, int world_size) : page_(page), world_size_(world_size) {}

  /// Counts the operations that all `members` have finished since the last look.
  void look(RankSet members);
  /// The ranks count from 0 again, and those that are `replaced` may have another clock.
  void restart(RankSet replaced);

  [[nodiscard]] const Latencies& latencies() const { return latencies_; }
  /// How long all the other members have waited for `rank` alone.
  [[nodiscard]] std::uint64_t delay_ns(int rank) const { return delays_ns_.at(rank); }
  /// Adds each rank's `most` latest operations. Only `ranks` have had any in this generation.
  void add_trails(v1::Dump& dump, RankSet ranks, int first_rank, int most) const;

 private:
  void count(std::uint64_t operation, RankSet members);

  const SharedPage& page_;
  int world_size_;
  std::uint64_t counted_ = 0;
  /// When each rank ended the last operation that was counted. After a reset, a history shows the
  /// old operations for a moment, and this keeps them from counting twice.
  std::array<std::uint64_t, kMaxRanks> counted_until_ns_{};
  std::array<std::uint64_t, kMaxRanks> delays_ns_{};
  Latencies latencies_;
};

}  // namespace commd::daemon
