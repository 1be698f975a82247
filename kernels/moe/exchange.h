// What the ranks of an MoE operation leave in the slots for each other, when they pull.
//
// A rank stages rows in its own slot and tells its peers, which read them from there. Its tokens
// are cut into a chunk for each block, and a chunk into waves. Block b deals only with chunk b of
// every rank. How a rank lays its rows out is its own choice, which it states in an Offer. So ranks
// need not agree on token counts or on the size of the buffer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/arenas.h"
#include "kernels/moe/push_layout.h"

namespace commd {

/// For each rank, a count of its tokens and then one for each of its experts.
inline constexpr int kMaxCounts = kMaxExperts + 2 * kMaxRanks;

/// Where a peer finds what a rank has for it.
struct Offer {
  std::uint32_t planes;      ///< Stands for the widths and element types of the planes.
  std::uint32_t stamp;       ///< Of the handle that the call was given.
  std::uint32_t new_stamp;   ///< All ranks give a new handle that of the first member's.
  RankSet members;           ///< Whom the block takes to be in the operation.
  std::int32_t tokens;       ///< The rank's own.
  std::int32_t ring_tokens;  ///< How many a block goes round. 0 if the rows are in the arena.
  std::int32_t arena_rows;
  std::uint32_t largest;  ///< Among the block's values, for the rank's other blocks.
  std::int64_t
      table_offset;  ///< In the slot: a Choice for each id, or a combine's row for each token.
  std::int64_t rows_offset;  ///< In the slot or the arena.
};

/// From a block to the same block of one rank. It is written before `staged` is released.
struct alignas(64) Signal {
  Offer offer;
  std::uint64_t staged;  ///< Each is a Progress.
  std::uint64_t pulled;

  [[nodiscard]] COMMD_HOST_DEVICE Offer read_offer() const {
    return {load_sys(offer.planes),       load_sys(offer.stamp),
            load_sys(offer.new_stamp),    load_sys(offer.members),
            load_sys(offer.tokens),       load_sys(offer.ring_tokens),
            load_sys(offer.arena_rows),   0,
            load_sys(offer.table_offset), load_sys(offer.rows_offset)};
  }
};

/// A count of waves under the whole operation number, so that no old one can pass for it.
struct Progress {
  static constexpr int kBits = 20;
  static constexpr int kAll = (1 << kBits) - 1;

  static COMMD_HOST_DEVICE std::uint64_t make(std::uint64_t operation, int waves) {
    return operation << kBits | waves;
  }
  static COMMD_HOST_DEVICE bool has_reached(std::uint64_t word, std::uint64_t wanted) {
    return word >= wanted && word >> kBits == wanted >> kBits;
  }
};

struct alignas(8) Choice {
  std::int32_t expert;
  float weight;
};

/// The start of an MoE buffer's slot. Peers write only this. Tables and rows follow it.
struct MoeSlot {
  Slot common;
  std::uint64_t spoiled[kMaxRanks];  ///< See spoiled_on().
  alignas(256) Signal signals[kMaxMoeBlocks][kMaxRanks];
  /// [source][block][column]: tokens for this rank, and then for each of its experts. A source has
  /// the same part in every operation, since one that has been masked may write late.
  std::int32_t counts[kMaxMoeBlocks * kMaxCounts];
  PushSlot push;
};
static_assert(sizeof(Signal) == 64);
inline constexpr std::int64_t kMoeTablesOffset = 11 * kMiB / 2;
static_assert(sizeof(MoeSlot) <= kMoeTablesOffset);
inline constexpr std::int64_t kMaxMoeSlotBytes = 34 * kMiB;

/// One block's tokens of a rank's.
struct Chunk {
  int first;
  int count;
  int ring_tokens;
  int first_place;

  Chunk() = default;
  COMMD_HOST_DEVICE Chunk(int tokens, int block, Divisor blocks, int ring_tokens)
      : ring_tokens(ring_tokens) {
    const int size = blocks.ceiling(tokens);
    first = lesser(block * size, tokens);
    count = lesser(size, tokens - first);
    first_place = block * lesser(size, ring_tokens);
  }

  /// Where token `first + index` is staged, in rows. It is less than places().
  [[nodiscard]] COMMD_HOST_DEVICE int place(int index) const {
    return first_place + (index < ring_tokens ? index : index % greater(ring_tokens, 1));
  }
  static COMMD_HOST_DEVICE std::int64_t places(int tokens, int blocks, int ring_tokens) {
    return lesser<std::int64_t>(tokens, std::int64_t{blocks} * ring_tokens);
  }
};

}  // namespace commd
