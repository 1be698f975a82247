// Where a rank's tokens would go. This involves no other rank.
#pragma once

#include <cstdint>

#include "kernels/core/status_page.h"
#include "kernels/moe/experts.h"

namespace commd {

struct TokenCountsOp {
  ExpertIds ids;
  int world_size;
  int tokens;
  int top_k;
  std::int32_t* per_rank;
  std::int32_t* per_expert;
  std::uint8_t* in_rank;  ///< Optional: [tokens, world_size].

  /// Calls `add(counter)` once for each rank and each expert that the token goes to. Counters are
  /// numbered by expert, and then by rank. False if an id is bad, which is then in `seen`.
  template <class Add>
  COMMD_HOST_DEVICE bool count(int token, std::int64_t& seen, Add add) const {
    const ExpertRanges ranges(ids.experts, world_size);
    int experts[kMaxTopK];
    RankSet ranks = 0;
    for (int k = 0; k < top_k; ++k) {
      const int expert = experts[k] = ids.read(token * top_k + k, seen);
      if (expert == ExpertIds::kBad) return false;
      bool is_new = expert != ExpertIds::kNone;
      for (int earlier = 0; earlier < k; ++earlier) is_new = is_new && experts[earlier] != expert;
      if (!is_new) continue;
      add(expert);
      ranks |= only(ranges.owner(expert));
    }
    for (int rank = 0; rank < world_size; ++rank) {
      if ((ranks & only(rank)) != 0) add(ids.experts + rank);
      if (in_rank != nullptr) in_rank[token * world_size + rank] = ranks >> rank & 1;
    }
    return true;
  }

  [[nodiscard]] COMMD_HOST_DEVICE int counters() const { return ids.experts + world_size; }
  [[nodiscard]] COMMD_HOST_DEVICE std::int32_t& output(int counter) const {
    return counter < ids.experts ? per_expert[counter] : per_rank[counter - ids.experts];
  }

  [[nodiscard]] Signature signature() const {
    return Signature::make(OpKind::kCountTokens, {}, Routing{ids.experts, top_k}, 0, 0);
  }
};

}  // namespace commd
