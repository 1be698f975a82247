#include "kernels/core/names.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

namespace commd {

std::string_view name_of(OpKind kind) {
  return pick(kind,
              {"all_reduce", "all_reduce_rmsnorm", "barrier", "all_reduce_sandwich", "all_gather",
               "all_gather_sandwich", "reduce_scatter", "dispatch", "combine", "count_rows",
               "balance", "prefetch", "count_tokens"},
              "an unknown operation");
}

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
