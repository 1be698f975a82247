// The jobs of a relayed dispatch, in order. NumberOwnTokens comes second.
#pragma once

#include "kernels/relay/moe_room.h"

namespace commd::relay {

struct ReadIds : MoeCall {
  static constexpr bool kPerThread = true;
  [[nodiscard]] std::int64_t items() const { return op.tokens; }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup /*thread group*/, std::int64_t token) const {
    std::uint64_t wanted_by = 0;
    for (int k = 0; k < op.top_k; ++k) {
      const int index = static_cast<int>(token) * op.top_k + k;
      std::int64_t seen = 0;
      const Choice choice{plan.ids.read(index, seen), weight_of(op, index)};
      if (choice.expert == ExpertIds::kBad) {
        const bool from_handle = op.at[MoeOp::kOldHandle] != nullptr;
        refuse(from_handle ? FaultKind::kStaleHandle : FaultKind::kBadExpert, token, seen);
      }
      if (choice.expert >= 0) wanted_by |= std::uint64_t{1} << island_of(choice.expert);
      for (int to = 0; to < islands(); ++to) at<Choice>(room.outbox(to))[index] = choice;
    }
    at<std::uint64_t>(room.own_islands)[token] = wanted_by;
  }
};

struct FindLargest : MoeCall {
  [[nodiscard]] std::int64_t items() const { return op.needs_tensor_largest() ? op.tokens : 0; }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t token) const {
    if (!is_routed(plan.ids, op.top_k, token)) return;
    threads.raise_largest(scratch().largest, op, op.at[MoeOp::kInput] + token * plan.input_bytes);
  }
};

struct Pack : MoeCall {
  [[nodiscard]] std::int64_t items() const {
    return std::int64_t{op.tokens} * ceil_div(plan.input_bytes, kPieceBytes);
  }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t item) const {
    const std::int64_t token = item % op.tokens;
    const std::uint64_t wanted_by = at<std::uint64_t>(room.own_islands)[token];
    for (int to = 0; to < islands(); ++to) {
      if ((wanted_by >> to & 1) == 0) continue;
      threads.write_record(
          op, plan, token, static_cast<int>(item / op.tokens), scratch().largest,
          at<std::byte>(room.outbox(to) + MoeRoom::table_bytes(op.tokens, op.top_k) +
                        std::int64_t{own_place(to, token)} * plan.record_bytes));
    }
  }
};

/// What the jobs have that follow the crossing. An entry is source * most_tokens + token.
struct Arrival : MoeCall {
  std::uint32_t stamp;
  std::uint64_t* loads;  ///< The rank's part of ExpertLoads.
  int most_tokens;
  int tokens[kMaxWorld];

  [[nodiscard]] COMMD_HOST_DEVICE std::int64_t entries() const {
    return std::int64_t{op.world_size} * most_tokens;
  }
  [[nodiscard]] COMMD_HOST_DEVICE int columns() const { return plan.local_experts + 2; }
  [[nodiscard]] COMMD_HOST_DEVICE std::int32_t& count(int source, int column) const {
    return scratch().counts[source * columns() + column];
  }
  [[nodiscard]] COMMD_HOST_DEVICE const std::byte* box_of(int source) const {
    return memories[room.topology.lane_of(source)] +
           room.inbox(room.topology.island_of(source), island());
  }
  [[nodiscard]] COMMD_HOST_DEVICE Choice* choices_of(std::int64_t entry) const {
    return at<Choice>(room.all_choices) + entry * op.top_k;
  }
  /// The token's first choice of an expert from `first` up to `end`, or -1.
  [[nodiscard]] COMMD_HOST_DEVICE int find_choice(std::int64_t entry, int first, int end) const {
    int found = -1;
    for (int k = op.top_k - 1; k >= 0; --k) {
      const int expert = choices_of(entry)[k].expert;
      if (expert >= first && expert < end) found = k;
    }
    return found;
  }
  [[nodiscard]] COMMD_HOST_DEVICE std::int32_t* handle() const {
    return op.as<std::int32_t>(MoeOp::kHandle);
  }
};

/// Each is read many times, and so is fetched from its lane first.
struct FetchChoices : Arrival {
  static constexpr bool kPerThread = true;
  [[nodiscard]] std::int64_t items() const { return entries() * op.top_k; }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup /*thread group*/, std::int64_t item) const {
    const auto source = static_cast<int>(item / op.top_k / most_tokens);
    const std::int64_t index = item % (std::int64_t{most_tokens} * op.top_k);
    if (index >= std::int64_t{tokens[source]} * op.top_k) return;
    const Choice choice = choices_of(0)[item] =
        reinterpret_cast<const Choice*>(box_of(source))[index];
    if (source == op.rank && op.kind == OpKind::kDispatch)
      handle()[plan.handle.own_ids + index] = choice.expert;
  }
};

struct NumberArrivals : Arrival {
  [[nodiscard]] std::int64_t items() const { return std::int64_t{op.world_size} * columns(); }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t item) const {
    const auto source = static_cast<int>(item / columns());
    const auto column = static_cast<int>(item % columns());
    const bool by_island = column == columns() - 1;
    int first = plan.first_expert + greater(column - 1, 0);
    int end = first + (column == 0 ? plan.local_experts : 1);
    if (by_island) {
      first = plan.ranges.first(island() * room.topology.lanes);
      end = plan.ranges.first((island() + 1) * room.topology.lanes);
    }
    const std::int64_t start = std::int64_t{source} * most_tokens;
    const int total = threads.number(
        tokens[source], [&](int token) { return find_choice(start + token, first, end) >= 0; },
        [&](int token, int place) {
          const std::int64_t entry = start + token;
          if (column == 0 || by_island) {
            at<std::int32_t>(room.token_places)[2 * entry + (by_island ? 1 : 0)] = place;
          } else if (place >= 0) {
            at<std::int32_t>(
                room.choice_places)[entry * op.top_k + find_choice(entry, first, end)] = place;
          }
        });
    if (threads.lane() == 0) count(source, column) = total;
  }
};

/// Turns counts into first rows, and writes those of the handle.
struct PlaceRuns : Arrival {
  [[nodiscard]] static std::int64_t items() { return 1; }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t /*item*/) const {
    Scratch& own = scratch();
    for (int source = threads.lane(); source < op.world_size; source += ThreadGroup::kSize) {
      own.rank_rows[source] = handle()[plan.handle.rank_rows + source] = count(source, 0);
      handle()[plan.handle.rank_tokens + source] = tokens[source];
    }
    threads.sync();
    for (int column = threads.lane(); column <= plan.local_experts; column += ThreadGroup::kSize) {
      int total = 0;
      for (int source = 0; source < op.world_size; ++source) {
        const int rows = count(source, column);
        const bool apart = column == 0 && op.layout == Layout::kRankMajor;
        count(source, column) = apart ? source * op.max_tokens : total;
        total += rows;
      }
      if (column == 0) {
        own.rows = total;
        continue;
      }
      own.expert_rows[column - 1] = handle()[plan.handle.expert_rows + column - 1] = total;
      if (op.kind == OpKind::kDispatch) fetch_add(loads[column], total);
    }
    threads.sync();
    if (threads.lane() == 0) finish_head();
  }

 private:
  COMMD_JOB_CODE void finish_head() const {
    Scratch& own = scratch();
    std::int64_t start = 0;
    std::int64_t expert_rows = 0;
    for (int local = 0; local <= plan.local_experts; ++local) {
      own.expert_starts[local] = handle()[plan.handle.expert_offsets + local] =
          static_cast<int>(start);
      if (local == plan.local_experts) break;
      const int padded = round_up(own.expert_rows[local], op.alignment);
      expert_rows += padded;
      start += op.layout == Layout::kBatched ? plan.run_rows : padded;
    }
    if (op.is_expanded()) own.rows = static_cast<int>(expert_rows);
    if (op.lacks_room_for(own.rows)) refuse(FaultKind::kTooManyRows, own.rows, op.rows);
    HandleHead& head = *op.as<HandleHead>(MoeOp::kHandle);
    head.stamp = stamp;
    head.seal = plan.seal;
    head.rows = own.rows;
    head.members = first_ranks(lesser(op.world_size, int{kMaxRanks}));
  }
};

struct Unpack : Arrival {
  [[nodiscard]] COMMD_HOST_DEVICE int pieces() const {
    return ceil_div(plan.wire_bytes[0], int{kPieceBytes});
  }
  [[nodiscard]] std::int64_t items() const { return entries() * pieces(); }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t item) const {
    const std::int64_t entry = item / pieces();
    const auto piece = static_cast<int>(item % pieces());
    const auto source = static_cast<int>(entry / most_tokens);
    if (entry % most_tokens >= tokens[source] || scratch().failed != 0) return;
    if (piece == 0) {
      for (int k = threads.lane(); k < op.top_k; k += ThreadGroup::kSize) describe_choice(entry, k);
    }
    const std::int32_t* places = at<std::int32_t>(room.token_places) + 2 * entry;
    if (places[0] < 0) return;

    WeightedRow targets[kMaxTopK];
    int rows = 0;
    for (int k = 0; k < op.top_k; ++k) {
      const int row = row_of(entry, k);
      if (row < 0 || (row & HandleLayout::kRepeat) != 0) continue;
      targets[rows++] = {row, multiplier_of(op, choices_of(entry)[k].expert)};
    }
    threads.read_record(op, plan,
                        box_of(source) + MoeRoom::table_bytes(tokens[source], op.top_k) +
                            std::int64_t{places[1]} * plan.record_bytes,
                        piece, targets, rows);
  }

 private:
  [[nodiscard]] COMMD_JOB_CODE int first_local(std::int64_t entry) const {
    return find_choice(entry, plan.first_expert, plan.first_expert + plan.local_experts);
  }

  /// As in HandleLayout::choice_rows.
  [[nodiscard]] COMMD_JOB_CODE int row_of(std::int64_t entry, int k) const {
    const auto source = static_cast<int>(entry / most_tokens);
    const int expert = choices_of(entry)[k].expert;
    const int local = plan.local_of(expert);
    if (local < 0) return -1;
    const int first =
        op.is_expanded() ? find_choice(entry, expert, expert + 1) : first_local(entry);
    const int row = op.is_expanded()
                        ? scratch().expert_starts[local] + count(source, 1 + local) +
                              at<std::int32_t>(room.choice_places)[entry * op.top_k + first]
                        : count(source, 0) + at<std::int32_t>(room.token_places)[2 * entry];
    return first == k ? row : row | HandleLayout::kRepeat;
  }

  COMMD_JOB_CODE void describe_choice(std::int64_t entry, int k) const {
    const auto token = static_cast<int>(entry / most_tokens * op.max_tokens + entry % most_tokens);
    const Choice* choices = choices_of(entry);
    const int first = first_local(entry);
    const int token_row = first < 0 ? -1 : row_of(entry, first);
    const int row = row_of(entry, k);
    if (k == 0) handle()[plan.handle.token_rows + token] = token_row;
    handle()[plan.handle.choice_rows + token * op.top_k + k] = row;
    handle()[plan.handle.choice_weights + token * op.top_k + k] =
        static_cast<std::int32_t>(bits_of(choices[k].weight));
    if (token_row >= 0 && !op.is_expanded())
      store_choice(op, token_row, k, choices[k], plan.local_of(choices[k].expert));
    if (row < 0 || (row & HandleLayout::kRepeat) != 0) return;
    store_if_wanted(op, MoeOp::kSources, row, token);
    if (!op.is_expanded()) return;
    float weight = choices[k].weight;
    for (int later = k + 1; later < op.top_k; ++later) {
      if (choices[later].expert == choices[k].expert) weight += choices[later].weight;
    }
    store_if_wanted(op, MoeOp::kOutWeights, row, weight);
  }
};

/// An item is a share of the rows after one run, or after the last.
struct MarkUnused : Arrival {
  static constexpr int kShares = 8;

  [[nodiscard]] COMMD_HOST_DEVICE int runs() const {
    if (op.is_expanded()) return plan.local_experts;
    return op.layout == Layout::kRankMajor ? op.world_size : 0;
  }
  [[nodiscard]] std::int64_t items() const { return (runs() + 1) * kShares; }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t item) const {
    const Scratch& own = scratch();
    const auto run = static_cast<int>(item / kShares);
    std::int64_t begin = op.has_fixed_runs() ? op.rows : own.rows;
    std::int64_t end = op.rows;
    if (run < runs() && op.is_expanded()) {
      begin = own.expert_starts[run] + own.expert_rows[run];
      end = own.expert_starts[run + 1];
    } else if (run < runs()) {
      begin = run * op.max_tokens + own.rank_rows[run];
      end = (run + 1) * op.max_tokens;
    }
    if (own.failed == 0) {
      mark_unused(op, begin, end,
                  static_cast<int>(item % kShares) * ThreadGroup::kSize + threads.lane(),
                  kShares * ThreadGroup::kSize);
    }
  }
};

}  // namespace commd::relay
