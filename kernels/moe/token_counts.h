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
    std::uint8_t* flags = in_rank == nullptr ? nullptr : in_rank + std::int64_t{token} * world_size;
    for (int rank = 0; flags != nullptr && rank < world_size; ++rank) flags[rank] = 0;
    for (int k = 0; k < top_k; ++k) {
      const int expert = experts[k] = ids.read(token * top_k + k, seen);
      if (expert == ExpertIds::kBad) return false;
      if (expert == ExpertIds::kNone) continue;
      const int rank = ranges.owner(expert);
      bool new_expert = true;
      bool new_rank = true;
      for (int earlier = 0; earlier < k; ++earlier) {
        new_expert &= experts[earlier] != expert;
        new_rank &=
            experts[earlier] < ranges.first(rank) || experts[earlier] >= ranges.first(rank + 1);
      }
      if (new_expert) add(expert);
      if (new_rank) add(ids.experts + rank);
      if (flags != nullptr) flags[rank] = 1;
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
