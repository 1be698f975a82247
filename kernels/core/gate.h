#pragma once

#include <cstdint>

#include "kernels/base/portable.h"
#include "kernels/core/op_history.h"

namespace commd {

inline constexpr int kMaxBlocks = 512;

/// A snapshot of Gate::state. One atomic add announces a block, reads the gate and yields the
/// operation number. The guard's atomic is on the same word, so neither side needs a fence.
///
/// The blocks of a launch add shares that sum to kOperation. Every one of them therefore sees the
/// same number, whatever the grid, and the next launch sees the next.
struct GateState {
  static constexpr std::uint64_t kRejectionMask = 0xFF;
  static constexpr std::uint64_t kFailed = 1 << 8;
  /// A launch must ask the status page before it touches the buffer's memory; see pass_guard().
  static constexpr std::uint64_t kGuarded = 1 << 9;
  static constexpr std::uint64_t kBlock = 1 << 10;
  static constexpr std::uint64_t kOperation = kBlock * 2 * kMaxBlocks;

  std::uint64_t bits;

  static COMMD_HOST_DEVICE std::uint64_t share(unsigned block, unsigned blocks) {
    return block == 0 ? kOperation - (blocks - 1) * kBlock : kBlock;
  }

  /// Counts from 1. It wraps after 2^44 operations, which keeps its parity and its tag in step.
  [[nodiscard]] COMMD_HOST_DEVICE std::uint64_t operation() const { return begun() + 1; }
  [[nodiscard]] COMMD_HOST_DEVICE std::uint64_t begun() const { return bits / kOperation; }
  [[nodiscard]] COMMD_HOST_DEVICE bool failed() const { return (bits & kFailed) != 0; }
  [[nodiscard]] COMMD_HOST_DEVICE bool guarded() const { return (bits & kGuarded) != 0; }
  [[nodiscard]] COMMD_HOST_DEVICE std::uint8_t rejections() const { return bits & kRejectionMask; }
  /// The sum of all shares so far.
  [[nodiscard]] COMMD_HOST_DEVICE std::uint64_t entries() const { return bits & ~(kBlock - 1); }
  /// What to XOR into the gate state to count one more rejected call.
  [[nodiscard]] COMMD_HOST_DEVICE std::uint64_t next_rejection() const {
    return (bits ^ (bits + 1)) & kRejectionMask;
  }
};

/// What a rank's own process can do to its gate while launches may be arriving.
struct GateOrder {
  enum Action : std::uint8_t {
    kGuard,
    kGuardAndFail,
    kUnguard,
    /// Back to operation 1, not failed and still guarded, if no launch has come since `gate state`.
    kRestart,
    kFollowMask,  ///< Only that, which every order does first.
  };
  /// The answer if a launch is in the way.
  static constexpr std::uint64_t kBusy = ~std::uint64_t{0};

  Action action;
  GateState gate_state{};
};

/// One rank's private words, zero at first. Peers never touch them.
struct Gate {
  static constexpr int kPostedWords = 10;

  alignas(128) std::uint64_t state;
  alignas(128) std::uint64_t exits;      ///< Shares of the blocks that have left.
  alignas(128) std::uint64_t occupants;  ///< Sum of the launch ids of the blocks inside.
  alignas(128) std::uint64_t looked_ns;  ///< When a waiting thread last read the status page.
  alignas(128) std::uint64_t completed;  ///< Shares of the daemon's blocks that have succeeded.
  alignas(128) std::uint32_t tickets;  ///< Drawn by the blocks of a launch, and 0 between launches.
  alignas(128) std::uint32_t unreceived;    ///< 1 from a Half::kSend until its Half::kReceive.
  alignas(128) std::uint64_t masked_ranks;  ///< The rank mask's, as far as a GPU has followed it.
  std::uint64_t spoiled;                    ///< The last operation that a mask spoiled.
  std::uint64_t swept;        ///< The last that erased what spoiled ones left in the inboxes.
  std::uint64_t agreed;       ///< An operation above its members; see agree_on_members().
  std::uint64_t followed_ns;  ///< When a waiting thread last read the rank mask.
  std::uint32_t retries;      ///< 1 if the last MoE barrier wants its call made again.
  /// The start of the latest post, for a kernel of the daemon's that lingers.
  alignas(128) std::uint64_t posted[kPostedWords];
  alignas(128) OpHistory history;

  /// Never waits. Returns the gate state, or GateOrder::kBusy.
  COMMD_HOST_DEVICE std::uint64_t obey(GateOrder order) {
    if (order.action == GateOrder::kFollowMask) return 0;
    if (order.action == GateOrder::kUnguard) return fetch_and(state, ~GateState::kGuarded);
    if (order.action == GateOrder::kRestart) return restart(order.gate_state);
    fetch_or(state,
             GateState::kGuarded | (order.action == GateOrder::kGuard ? 0 : GateState::kFailed));
    // Exits are read first, so equality means that there was a moment with nobody inside.
    fence_system();
    const std::uint64_t left = load_sys(exits);
    fence_system();
    const GateState now{load_sys(state)};
    const bool between_launches = left == now.entries() && left % GateState::kOperation == 0;
    const bool between_halves = !now.failed() && load_sys(unreceived) != 0;
    // A receive occupies the gate before it clears that word.
    fence_system();
    const bool idle = between_launches && !between_halves && load_sys(occupants) == 0;
    return idle ? now.bits : GateOrder::kBusy;
  }

 private:
  COMMD_HOST_DEVICE std::uint64_t restart(GateState expected) {
    if (!compare_and_swap(state, expected.bits, GateState::kGuarded)) return GateOrder::kBusy;
    fetch_add(exits, 0 - expected.entries());
    store_sys(completed, std::uint64_t{0});
    store_sys(unreceived, 0U);
    store_sys(tickets, 0U);
    store_sys(spoiled, std::uint64_t{0});
    store_sys(swept, std::uint64_t{0});
    store_sys(agreed, std::uint64_t{0});
    store_sys(retries, 0U);
    for (std::uint64_t& word : posted) store_sys(word, std::uint64_t{0});
    history.clear();
    // A hand-off occupies the gate before it takes a gate state, and may have seen the failure.
    fence_system();
    return load_sys(occupants) == 0 ? GateState::kGuarded : GateOrder::kBusy;
  }
};

}  // namespace commd
