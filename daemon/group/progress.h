#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

#include "proto/ipc/shared_page.h"

namespace commd::daemon {

/// How far a group's ranks have got, from looking at their gates now and then.
class Progress {
 public:
  struct Rank {
    std::uint64_t operation = 0;
    std::uint64_t input_bytes = 0;
    bool inside = false;
    std::chrono::steady_clock::time_point moved{};  ///< When `operation` was last seen to change.
  };

  Progress(const SharedPage& page, int world_size) : page_(page), ranks_(world_size) {}

  void look();
  /// The ranks count from 0 again.
  void restart() { ranks_.assign(ranks_.size(), {}); }

  [[nodiscard]] const Rank& rank(int index) const { return ranks_.at(index); }
  /// Those of `members` for which another has waited a second or more.
  [[nodiscard]] RankSet late(RankSet members) const;
  /// Whether any rank has begun an operation just now.
  [[nodiscard]] bool is_moving() const;

 private:
  const SharedPage& page_;
  std::vector<Rank> ranks_;
};

}  // namespace commd::daemon
