// What the ranks of a small dispatch or combine store into each other's slots.
//
// Every operation begins with a Notice to each rank. From the same notices all ranks choose one
// Transport. Each source has its own part of everything here, at a place that never changes, so a
// rank that has been masked and stores late can reach nothing that is still read.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/group.h"

namespace commd {

inline constexpr int kMaxMoeBlocks = 128;

/// A warp moves a piece of a row at a time. In each sweep, a lane has one packet.
inline constexpr int kPieceSweeps = 4;
inline constexpr int kSweepBytes = 32 * kPacketBytes;
inline constexpr int kPieceBytes = kPieceSweeps * kSweepBytes;

inline constexpr int kInboxPieces = 1888;     ///< Of all sources together.
inline constexpr int kMaxPushChoices = 2048;  ///< Of one source.
/// Shared memory for a dispatch's RoutingBitmap.
inline constexpr int kBitmapWords = 10800;

enum class Transport : std::uint8_t {
  kInbox,   ///< Rows are pushed to the receiver's slot, and it copies or sums them.
  kDirect,  ///< A dispatch stores into peers' outputs, and a combine reads peers' inputs.
  kPull,    ///< Rows stream through the sender's slot; see exchange.h.
};

/// The transports that a rank can take part in, besides kPull.
struct Ways {
  static constexpr unsigned kInbox = 1;
  static constexpr unsigned kDirect = 2;
  /// With kInbox: so few rows that copying them costs less than kDirect's further crossings.
  static constexpr unsigned kFewRows = 4;
  static constexpr unsigned kAll = 7;

  /// `shared` has the ways that all ranks have.
  static COMMD_HOST_DEVICE Transport choose(unsigned shared) {
    if ((shared & (kDirect | kFewRows)) == kDirect) return Transport::kDirect;
    return (shared & kInbox) != 0 ? Transport::kInbox : Transport::kPull;
  }
};

/// How a rank arranges the rows that it receives.
struct RowLayout {
  Layout layout;
  bool column_major_scales;
  int max_tokens;
  int alignment;
  int rows;

  [[nodiscard]] COMMD_HOST_DEVICE bool is_expanded() const {
    return layout == Layout::kBatched || layout == Layout::kGrouped;
  }
  /// Rows come in runs that start this far apart.
  [[nodiscard]] COMMD_HOST_DEVICE int run_rows(int world_size) const {
    if (layout == Layout::kBatched) return world_size * max_tokens;
    return layout == Layout::kRankMajor ? max_tokens : rows;
  }
};

/// What a rank says of its call. Its words travel as Tagged payloads.
struct Notice {
  enum Word : std::uint8_t {
    kCall,  ///< Its tokens, its members and its Ways.
    kPlanes,
    kStamp,
    kNewStamp,  ///< These three are as in an Offer.
    kRows,
    kRuns,        ///< These two are its RowLayout.
    kArenaBytes,  ///< How much of its arena the next words reach into.
    kOffsets,     ///< Of each plane of a dispatch's output, or of a combine's input.
    kWords = 16,
  };

  std::uint64_t words[kWords];

  static COMMD_HOST_DEVICE std::uint64_t call(int tokens, RankSet members, unsigned ways) {
    return tokens | std::uint64_t{members} << 20 | std::uint64_t{ways} << 40;
  }
  static COMMD_HOST_DEVICE int tokens_of(std::uint64_t call) {
    return static_cast<int>(call & 0xFFFFF);
  }
  static COMMD_HOST_DEVICE unsigned ways_of(std::uint64_t call) { return call >> 40 & Ways::kAll; }

  [[nodiscard]] COMMD_HOST_DEVICE int tokens() const { return tokens_of(words[kCall]); }
  [[nodiscard]] COMMD_HOST_DEVICE RankSet members() const { return words[kCall] >> 20 & 0xFFFF; }

  void set_row_layout(const RowLayout& rows) {
    words[kRows] = rows.rows | std::uint64_t{static_cast<std::uint8_t>(rows.layout)} << 32 |
                   std::uint64_t{rows.column_major_scales} << 40;
    words[kRuns] = rows.max_tokens | static_cast<std::uint64_t>(rows.alignment) << 32;
  }
  [[nodiscard]] COMMD_HOST_DEVICE RowLayout row_layout() const {
    return {static_cast<Layout>(words[kRows] >> 32 & 0xFF), words[kRows] >> 40 != 0,
            static_cast<int>(words[kRuns]), static_cast<int>(words[kRuns] >> 32),
            static_cast<int>(words[kRows])};
  }
};

/// All bits are ones in a fresh slot, and no word that is sent is like that.
struct PushSlot {
  static constexpr std::uint64_t kNothing = ~std::uint64_t{0};

  alignas(256) Notice notices[kMaxRanks];
  /// Tagged: a dispatch's expert + 1 above its weight, or a combine's given weight.
  std::uint64_t choices[kMaxRanks][kMaxPushChoices];

  // The rest hold whole operation numbers, as outcome() makes them.

  /// [block][source]: it touches this rank's arena no more. True unless it has failed.
  std::uint64_t finished[kMaxMoeBlocks][kMaxRanks];
  /// For each of this rank's own blocks: the send half of a call has sent the rows.
  std::uint64_t sent[kMaxMoeBlocks];
  /// For a token's first piece in a combine: whether the source has a part for it.
  std::uint64_t has_part[kInboxPieces];
  /// The piece has arrived, though some of its words look empty.
  std::uint64_t released[kInboxPieces];

  /// Empty words between operations. The receiver erases what it takes.
  alignas(256) std::byte inbox[kInboxPieces][kPieceBytes];

  static COMMD_HOST_DEVICE std::uint64_t outcome(std::uint64_t operation, bool holds) {
    return 2 * operation + (holds ? 1 : 0);
  }
  static COMMD_HOST_DEVICE bool is_outcome_of(std::uint64_t word, std::uint64_t operation) {
    return word / 2 == operation;
  }
  /// For a Tagged word.
  static COMMD_HOST_DEVICE bool has_come(std::uint64_t word, std::uint64_t operation) {
    return Tagged::lead(word, operation) == 0 && word != kNothing;
  }
};

}  // namespace commd
