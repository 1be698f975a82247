#pragma once

#include <cstdint>

#include "kernels/core/portable.h"

namespace commd {

inline constexpr int kMaxBlocks = 512;

/// A snapshot of Gate::ticket. One atomic add announces a block, reads the gate and yields the
/// operation number. The closer's atomic is on the same word, so neither side needs a fence.
///
/// The blocks of a launch add shares that sum to kOperation. Every one of them therefore sees the
/// same number, whatever the grid, and the next launch sees the next.
struct Ticket {
  static constexpr std::uint64_t kRejectionMask = 0xFF;
  static constexpr std::uint64_t kFailed = 1 << 8;
  static constexpr std::uint64_t kClosed = 1 << 9;
  static constexpr std::uint64_t kBlock = 1 << 10;
  static constexpr std::uint64_t kOperation = kBlock * 2 * kMaxBlocks;

  std::uint64_t bits;

  static COMMD_HOST_DEVICE std::uint64_t share(unsigned block, unsigned blocks) {
    return block == 0 ? kOperation - (blocks - 1) * kBlock : kBlock;
  }

  /// Counts from 1. It wraps after 2^44 operations, which keeps its parity and its tag in step.
  [[nodiscard]] COMMD_HOST_DEVICE std::uint64_t operation() const { return bits / kOperation + 1; }
  [[nodiscard]] COMMD_HOST_DEVICE bool open() const { return (bits & (kFailed | kClosed)) == 0; }
  [[nodiscard]] COMMD_HOST_DEVICE std::uint8_t rejections() const { return bits & kRejectionMask; }
  /// The sum of all shares so far.
  [[nodiscard]] COMMD_HOST_DEVICE std::uint64_t entries() const { return bits & ~(kBlock - 1); }
  /// What to XOR into the ticket to count one more rejected call.
  [[nodiscard]] COMMD_HOST_DEVICE std::uint64_t next_rejection() const {
    return (bits ^ (bits + 1)) & kRejectionMask;
  }
};

/// One rank's private words, in its own device's memory, zero at first. Peers never touch them.
struct Gate {
  alignas(128) std::uint64_t ticket;
  alignas(128) std::uint64_t exits;      ///< Shares of the blocks that have left.
  alignas(128) std::uint64_t occupants;  ///< Sum of the badges of the blocks inside.
  alignas(128) std::uint64_t looked_ns;  ///< When a waiting thread last read the status page.
  alignas(128) std::uint32_t completed;  ///< The last post that the daemon finished.
};

}  // namespace commd
