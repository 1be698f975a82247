// The plan of a balanced dispatch. Every rank works out the same one from all ranks' counts.
//
// A rank's surplus is the rows of its own experts, less an even share. The largest surplus fills
// the whole of the largest deficit, until none is left; so a rank borrows from only one other. A
// donor meets its largest quota from its expert with the most rows left. Ties go to the lowest
// index. An expert's rows are numbered by source rank and then by token, and dealt out in rank
// order.
#pragma once

#include <cstdint>

#include "kernels/moe/plan.h"

namespace commd {

/// BalancedGroups of all ranks are at most kMaxExperts.
inline constexpr int kMaxBalancedExperts = kMaxExperts / 2;

/// A `Team` is thread groups of lanes that run the plan together: warps on a GPU, and one lane on a
/// CPU. It has threads(), groups(), lane(), lanes() and sync(), and within a thread group
/// sync_group(), most(), sum() and sum_so_far().
class BalancePlan {
 public:
  /// `count(source, expert)` is that member's tokens for the expert, which may be anything.
  template <class Team, class Count>
  COMMD_HOST_DEVICE void make(Team team, const MoeOp& op, const MoePlan& plan, RankSet members,
                              Count count) {
    const int thread = team.threads() * team.lanes() + team.lane();
    const int threads = team.groups() * team.lanes();
    const int places = op.world_size * plan.ranges.most();
    for (int expert = thread; expert < op.experts; expert += threads) {
      int total = 0;
      int counts[kMaxRanks];  // All loaded before any is needed.
      for (int source = 0; source < kMaxRanks; ++source)
        counts[source] = includes(members, source) ? count(source, expert) : 0;
      for (int source = 0; source < kMaxRanks; ++source) {
        if (source == op.rank) earlier_[expert] = total;
        total += greater(lesser<int>(counts[source], kMaxMoeTokens), 0);
      }
      totals_[expert] = kept_[expert] = total;
    }
    for (int i = thread; i < places; i += threads) taken_[i] = 0;
    for (int slot = thread; slot < op.slots; slot += threads) in_slots_[slot] = -1;
    team.sync();
    for (int rank = team.threads(); rank < op.world_size; rank += team.groups()) {
      int rows = 0;
      for (int local = team.lane(); local < plan.ranges.count(rank); local += team.lanes())
        rows += totals_[plan.ranges.first(rank) + local];
      rows = team.sum(rows);
      if (team.lane() == 0) surpluses_[rank] = includes(members, rank) ? rows : 0;
    }
    team.sync();
    if (thread == 0) pair_ranks(op.world_size, members);
    team.sync();
    for (int donor = team.threads(); donor < op.world_size; donor += team.groups())
      lend(team, op.world_size, plan.ranges, donor);
    team.sync();
    for (int i = thread; i < places; i += threads) choose_group(op, i);
    for (int expert = thread; expert < op.experts; expert += threads) find_home(op, plan, expert);
    team.sync();
  }

  [[nodiscard]] COMMD_HOST_DEVICE int total(int expert) const { return totals_[expert]; }

  /// The group, counted over all ranks, of this rank's `index`-th token for `expert`.
  [[nodiscard]] COMMD_HOST_DEVICE int group_of(const MoeOp& op, const MoePlan& plan, int expert,
                                               int index) const {
    const BalancedGroups groups{plan.ranges.most(), op.slots};
    const auto [home, owner] = homes_[expert];
    if (kept_[expert] == totals_[expert]) return home;
    const int local = expert - plan.ranges.first(owner);
    int row = earlier_[expert] + index;
    COMMD_NO_UNROLL
    for (RankSet left = takers_[owner]; left != 0; left &= left - 1) {
      const int rank = lowest_of(left);
      row -= rank == owner ? kept_[expert] : taken_[rank * groups.most + local];
      if (row < 0)
        return rank == owner ? home : rank * groups.each() + groups_[rank * groups.most + local];
    }
    return home;
  }

  /// For one thread group. Writes kSlotExperts and kGroups, and returns this rank's rows with their
  /// padding.
  template <class Team>
  COMMD_HOST_DEVICE int describe(Team team, const MoeOp& op, const MoePlan& plan) const {
    // A plan has no counts by expert.
    for (int word = plan.handle.expert_rows + team.lane(); word < plan.handle.own_ids;
         word += team.lanes())
      op.as<std::int32_t>(MoeOp::kHandle)[word] = 0;
    const int count = op.experts + op.slots;
    int end = 0;
    for (int first = 0; first < count; first += team.lanes()) {
      const int group = first + team.lane();
      const int rows = group < count ? rows_of(op, plan, group) : 0;
      const int padded = round_up(rows, op.alignment);
      const int own_end = end + team.sum_so_far(padded);
      end += team.sum(padded);
      if (group >= count) continue;
      op.as<std::int32_t>(MoeOp::kGroups)[group] = own_end;
      op.as<std::int32_t>(MoeOp::kGroups)[count + group] = rows;
      if (group < op.experts) continue;
      const int local = in_slots_[group - op.experts];
      op.as<std::int32_t>(MoeOp::kSlotExperts)[group - op.experts] =
          local < 0 ? -1 : plan.ranges.first(donors_[op.rank]) + local;
    }
    return end;
  }

 private:
  static constexpr unsigned kIndexMask = kMaxBalancedExperts - 1;

  /// An expert's group on its owner.
  struct alignas(4) Home {
    std::int16_t group;
    std::int16_t owner;
  };

  static COMMD_HOST_DEVICE int lowest_of(RankSet ranks) {
#ifdef __CUDA_ARCH__
    return __ffs(static_cast<int>(ranks)) - 1;
#else
    return __builtin_ctz(ranks);
#endif
  }

  COMMD_HOST_DEVICE void find_home(const MoeOp& op, const MoePlan& plan, int expert) {
    const BalancedGroups groups{plan.ranges.most(), op.slots};
    const int owner = plan.ranges.owner(expert);
    const bool borrows_below = donors_[owner] >= 0 && donors_[owner] < owner;
    const int group = owner * groups.each() + (borrows_below ? groups.most : 0) + expert -
                      plan.ranges.first(owner);
    homes_[expert] = {static_cast<std::int16_t>(group), static_cast<std::int16_t>(owner)};
  }

  /// The index below `count` of the greatest `value(index)`.
  template <class Team, class Value>
  static COMMD_HOST_DEVICE int find_largest(Team team, int count, Value value) {
    unsigned best = 0;
    for (int i = team.lane(); i < count; i += team.lanes()) {
      const auto size = static_cast<unsigned>(lesser(value(i), 1 << 21));
      best = greater(best, size * kMaxBalancedExperts + (kIndexMask - i));
    }
    return static_cast<int>(kIndexMask - (team.most(best) & kIndexMask));
  }

  COMMD_HOST_DEVICE void pair_ranks(int world_size, RankSet members) {
    int rows = 0;
    int count = 0;
    for (int rank = 0; rank < world_size; ++rank) {
      rows += surpluses_[rank];
      count += includes(members, rank) ? 1 : 0;
      donors_[rank] = -1;
      takers_[rank] = only(rank);
    }
    const ExpertRanges shares(rows, count);
    for (int rank = 0, place = 0; rank < world_size; ++rank) {
      if (includes(members, rank)) surpluses_[rank] -= shares.count(place++);
    }
    while (true) {
      int donor = 0;
      int borrower = 0;
      for (int rank = 1; rank < world_size; ++rank) {
        if (surpluses_[rank] > surpluses_[donor]) donor = rank;
        if (surpluses_[rank] < surpluses_[borrower]) borrower = rank;
      }
      if (surpluses_[donor] <= 0) return;
      donors_[borrower] = donor;
      takers_[donor] |= only(borrower);
      quotas_[borrower] = -surpluses_[borrower];
      surpluses_[donor] += surpluses_[borrower];
      surpluses_[borrower] = 0;
    }
  }

  template <class Team>
  COMMD_HOST_DEVICE void lend(Team team, int world_size, ExpertRanges ranges, int donor) {
    int* kept = kept_ + ranges.first(donor);
    const auto quota = [&](int rank) { return donors_[rank] == donor ? quotas_[rank] : 0; };
    while (ranges.count(donor) > 0) {
      const int borrower = find_largest(team, world_size, quota);
      const int local = find_largest(team, ranges.count(donor), [&](int i) { return kept[i]; });
      const int moved = lesser(quota(borrower), kept[local]);
      if (moved == 0) return;
      team.sync_group();
      if (team.lane() == 0) {
        quotas_[borrower] -= moved;
        kept[local] -= moved;
        taken_[borrower * ranges.most() + local] = moved;
      }
      team.sync_group();
    }
  }

  /// A rank's slots go to the experts of which it has borrowed most, and on a tie to the higher.
  COMMD_HOST_DEVICE void choose_group(const MoeOp& op, int index) {
    if (taken_[index] == 0) return;
    const BalancedGroups groups = op.groups();
    const int rank = index / groups.most;
    const int local = index % groups.most;
    const int* taken = taken_ + rank * groups.most;
    int ahead = 0;
    for (int other = 0; other < groups.most; ++other)
      ahead += taken[other] + (other > local ? 1 : 0) > taken[local] ? 1 : 0;
    const int in_place = (donors_[rank] < rank ? 0 : groups.most) + local;
    groups_[index] =
        static_cast<std::int16_t>(ahead < groups.slots ? groups.first_slot() + ahead : in_place);
    if (rank == op.rank && ahead < groups.slots)
      in_slots_[ahead] = static_cast<std::int16_t>(local);
  }

  /// Of this rank, for each expert and then each slot.
  [[nodiscard]] COMMD_HOST_DEVICE int rows_of(const MoeOp& op, const MoePlan& plan,
                                              int group) const {
    const int own = op.rank * plan.ranges.most();
    if (group >= op.experts)
      return in_slots_[group - op.experts] < 0 ? 0 : taken_[own + in_slots_[group - op.experts]];
    const int owner = plan.ranges.owner(group);
    if (owner == op.rank) return kept_[group];
    if (owner != donors_[op.rank]) return 0;
    const int index = own + group - plan.ranges.first(owner);
    return taken_[index] > 0 && groups_[index] < op.groups().first_slot() ? taken_[index] : 0;
  }

  // By expert.
  int totals_[kMaxBalancedExperts];
  int earlier_[kMaxBalancedExperts];  // Rows from the ranks before this one.
  int kept_[kMaxBalancedExperts];     // By its owner.
  Home homes_[kMaxBalancedExperts];
  // By borrower, and then by its donor's expert.
  int taken_[kMaxBalancedExperts];
  std::int16_t groups_[kMaxBalancedExperts];
  // By rank.
  int surpluses_[kMaxRanks];
  int donors_[kMaxRanks];  // Or -1.
  int quotas_[kMaxRanks];
  RankSet takers_[kMaxRanks];               // The rank, and those that borrow from it.
  std::int16_t in_slots_[kMaxExpertSlots];  // This rank's donor's expert in each, or -1.
};

}  // namespace commd
