// What a dispatch leaves in the caller's memory: its counts, and all that a combine or a second
// dispatch needs. It does not depend on the grid. The caller can write it, so readers bound it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "commd/types.h"
#include "kernels/moe/experts.h"
#include "kernels/moe/push_layout.h"

namespace commd {

struct HandleHead {
  /// As `members`: the dispatch was spoiled, and so is whatever uses its handle.
  static constexpr std::uint32_t kSpoiled = 0xA5A5FFFF;
  /// In `stamp`: the handle has HandleLayout::own_rows and own_weights.
  static constexpr std::uint32_t kHasOwnRows = 1U << 30;

  std::uint32_t stamp;    ///< Names the dispatch, alike on all ranks. 0 unless it succeeded.
  std::uint32_t seal;     ///< Stands for the shape that the tables have.
  std::int32_t rows;      ///< In use. With Layout::kGrouped, padding included.
  std::uint32_t members;  ///< The ranks that took part, a bit each.
  std::int32_t rank_rows[kMaxRanks];    ///< Tokens received from each rank.
  std::int32_t rank_tokens[kMaxRanks];  ///< Tokens that each rank had.

  /// Operation numbers start again after a reset, so the time is in it too.
  static COMMD_HOST_DEVICE std::uint32_t make_stamp(std::uint64_t operation, std::uint64_t now_ns) {
    return static_cast<std::uint32_t>(operation + now_ns / 32) % kHasOwnRows | 1U << 31;
  }
};

/// Where the tables lie, in 32-bit words. Those about received tokens have an entry for every token
/// of every rank, at source * max_tokens + token.
struct HandleLayout {
  /// Set in `choice_rows` if an earlier choice of the token has the same row.
  static constexpr std::int32_t kRepeat = 1 << 30;

  /// Those of the head, which are longer if there are more ranks.
  int rank_rows;
  int rank_tokens;
  int expert_rows;
  int expert_offsets;  ///< Each local expert's first row, and then the end of the last.
  int own_ids;         ///< Of this rank's tokens, after placement.
  int token_rows;      ///< A row of the token, or -1.
  int choice_rows;     ///< For each of its top_k choices, the row or -1.
  int choice_weights;
  int own_rows;  ///< For each of this rank's choices, the row that its expert's rank gave it.
  int own_weights;
  int words;

  COMMD_HOST_DEVICE HandleLayout(int experts, int world_size, int max_tokens, int top_k)
      : rank_rows(offsetof(HandleHead, rank_rows) / 4),
        rank_tokens(rank_rows + greater(world_size, int{kMaxRanks})),
        expert_rows(round_up(2 * rank_tokens - rank_rows, 4)),
        expert_offsets(expert_rows + round_up(ExpertRanges(experts, world_size).most(), 4)),
        own_ids(expert_offsets + ExpertRanges(experts, world_size).most() + 1),
        token_rows(own_ids + max_tokens * top_k),
        choice_rows(token_rows + world_size * max_tokens),
        choice_weights(choice_rows + world_size * max_tokens * top_k),
        own_rows(choice_weights + world_size * max_tokens * top_k),
        own_weights(own_rows + lesser(max_tokens * top_k, int{kMaxPushChoices})),
        words(2 * own_weights - own_rows) {}
};

}  // namespace commd
