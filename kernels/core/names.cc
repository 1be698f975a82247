#include "kernels/core/names.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

namespace commd {

std::string name_ranks(RankSet ranks, const StatusPage* status) {
  const int first_rank = status == nullptr ? 0 : load_sys(status->first_rank);
  return name_ranks(ranks, std::clamp(first_rank, 0, kMaxWorld), status);
}

std::string name_ranks(RankSet ranks, int first_rank, const StatusPage* status) {
  std::string text = std::popcount(ranks) == 1 ? "rank" : "ranks";
  const char* separator = " ";
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    if (!includes(ranks, rank)) continue;
    text += fmt::format("{}{}", separator, first_rank + rank);
    if (status != nullptr) text += fmt::format(" (pid {})", load_sys(status->ranks[rank].pid));
    separator = ", ";
  }
  return text;
}

}  // namespace commd
