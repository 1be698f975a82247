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

/// An inbox has room for a word from each lane after a piece's packets.
inline constexpr int kInboxPieceBytes = kPieceBytes + 32 * 4;
inline constexpr int kInboxPieces = 1792;  ///< Of all sources together: 32 tokens of 14 KiB from 8.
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
  /// Not a way, but ANDed over the ranks like one: its rows are not in Layout::kGrouped.
  static constexpr unsigned kUngrouped = 8;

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
  int run_rows;  ///< Rows come in runs that start this far apart, or else in one.
  int alignment;
  int rows;

  [[nodiscard]] COMMD_HOST_DEVICE bool is_expanded() const {
    return layout == Layout::kBatched || layout == Layout::kGrouped;
  }
};

/// The payload of a Tagged word, in two fields. No word that is sent has all ones in `high`.
struct Fields {
  std::uint32_t low;
  std::uint16_t high;
  std::uint16_t tag;
};

COMMD_HOST_DEVICE inline Fields fields_of(std::uint64_t word) {
  return {static_cast<std::uint32_t>(word), static_cast<std::uint16_t>(word >> 32)};
}

/// What a rank says of its call.
struct alignas(16) Notice {
  enum Word : std::uint8_t {
    kShape,   ///< Offer::planes, and the ranks that are no members.
    kStamp,   ///< That of its old handle, and its Ways.
    kTokens,  ///< A stamp for the new handle, and its tokens if it has any Ways.
    kReach,   ///< How many packets of its arena the offsets reach into.
    kRows,
    kRuns,     ///< These two are its RowLayout.
    kOffsets,  ///< In packets: of each plane of a dispatch's output, or of a combine's input.
    kWords = 12,
  };

  Fields words[kWords];

  [[nodiscard]] COMMD_HOST_DEVICE int tokens() const { return words[kTokens].high; }

  void set_row_layout(const RowLayout& rows) {
    words[kRows] = {static_cast<std::uint32_t>(rows.rows),
                    static_cast<std::uint16_t>(static_cast<int>(rows.layout) |
                                               (rows.column_major_scales ? 0x100 : 0))};
    words[kRuns] = {static_cast<std::uint32_t>(rows.run_rows),
                    static_cast<std::uint16_t>(rows.alignment)};
  }
  [[nodiscard]] COMMD_HOST_DEVICE RowLayout row_layout() const {
    return {static_cast<Layout>(words[kRows].high & 0xFF), words[kRows].high > 0xFF,
            static_cast<int>(words[kRuns].low), words[kRuns].high,
            static_cast<int>(words[kRows].low)};
  }
};

/// A choice of a dispatch, as the payload of a Tagged word. That of zero has no expert.
struct SentChoice {
  static constexpr int kDropped = -2;  ///< As `expert`: its rank is no member.
  static constexpr int kMaxExperts = 4090;

  int expert;
  int owner;
  float weight;

  [[nodiscard]] COMMD_HOST_DEVICE std::uint64_t payload() const {
    return static_cast<std::uint64_t>(owner << 12 | (expert + 3)) << 32 | bits_of(weight);
  }
  static COMMD_HOST_DEVICE SentChoice of(std::uint64_t word) {
    const auto high = static_cast<int>(word >> 32);
    return {(high & 0xFFF) - 3, high >> 12 & 0xF, float_of(static_cast<std::uint32_t>(word))};
  }
};

/// All bits are ones in a fresh slot, and no word that is sent is like that.
struct PushSlot {
  static constexpr std::uint64_t kNothing = ~std::uint64_t{0};

  /// From each source, as Tagged words: its Notice, and then its choices. Those are SentChoices in
  /// a dispatch, and the given weights in a combine.
  alignas(256) std::uint64_t messages[kMaxRanks][Notice::kWords + kMaxPushChoices];

  // The rest hold whole operation numbers, as outcome() makes them.

  /// [block][source]: it touches this rank's arena no more. True unless it has failed.
  std::uint64_t finished[kMaxMoeBlocks][kMaxRanks];
  /// For a token's first piece in a combine: whether the source has a part for it.
  std::uint64_t has_part[kInboxPieces];
  /// The piece has arrived, though some of its words look empty.
  std::uint64_t released[kInboxPieces];

  /// Empty words between operations. The receiver erases what it takes.
  alignas(256) std::byte inbox[kInboxPieces][kInboxPieceBytes];

  static COMMD_HOST_DEVICE std::uint64_t outcome(std::uint64_t operation, bool holds) {
    return 2 * operation + (holds ? 1 : 0);
  }
  static COMMD_HOST_DEVICE bool is_outcome_of(std::uint64_t word, std::uint64_t operation) {
    return word / 2 == operation;
  }
};

}  // namespace commd
