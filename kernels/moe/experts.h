#pragma once

#include <cstddef>
#include <cstdint>

#include "commd/types.h"
#include "kernels/base/portable.h"

namespace commd {

/// Which rank has which experts: consecutive ones, and one more on the first ranks if they do not
/// divide evenly.
struct ExpertRanges {
  int each;
  int extra;

  COMMD_HOST_DEVICE ExpertRanges(int experts, int world_size)
      // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a group has a member
      : each(experts / world_size), extra(experts % world_size) {}

  [[nodiscard]] COMMD_HOST_DEVICE int first(int rank) const {
    return rank * each + lesser(rank, extra);
  }
  [[nodiscard]] COMMD_HOST_DEVICE int count(int rank) const {
    return each + (rank < extra ? 1 : 0);
  }
  [[nodiscard]] COMMD_HOST_DEVICE int most() const { return count(0); }
  [[nodiscard]] COMMD_HOST_DEVICE int owner(int expert) const {
    return expert < first(extra) ? expert / (each + 1) : (expert - extra) / each;
  }
};

/// A balanced dispatch is a grouped one, to groups that stand in for experts. A rank borrows from
/// only one other. So it has groups for the experts of two ranks, in rank order, and then for its
/// slots.
struct BalancedGroups {
  int most;  ///< ExpertRanges::most()
  int slots;

  [[nodiscard]] COMMD_HOST_DEVICE int first_slot() const { return 2 * most; }
  [[nodiscard]] COMMD_HOST_DEVICE int each() const { return first_slot() + slots; }
};

/// A caller's expert ids, which may be anything and may change while they are read.
struct ExpertIds {
  static constexpr int kNone = -1;
  static constexpr int kBad = -2;

  const std::byte* ids;
  bool wide;
  const std::int32_t* placement;  ///< Optional: where each id's expert is, or kNone.
  int placement_size;
  int experts;

  /// Gives an expert, kNone or kBad. `seen` is the id as the caller gave it.
  COMMD_HOST_DEVICE int read(int index, std::int64_t& seen) const {
    return place(seen = load(index));
  }

  // Its two steps.
  [[nodiscard]] COMMD_HOST_DEVICE std::int64_t load(int index) const {
    return wide ? load_sys(reinterpret_cast<const std::int64_t*>(ids)[index])
                : load_sys(reinterpret_cast<const std::int32_t*>(ids)[index]);
  }
  [[nodiscard]] COMMD_HOST_DEVICE int place(std::int64_t seen) const {
    int expert = seen == static_cast<int>(seen) ? static_cast<int>(seen) : kBad;
    if (placement != nullptr && expert != kNone) {
      const auto index = static_cast<unsigned>(expert);
      expert = index < static_cast<unsigned>(placement_size) ? load_sys(placement[index]) : kBad;
    }
    return expert >= kNone && expert < experts ? expert : kBad;
  }
};

}  // namespace commd
