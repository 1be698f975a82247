// The jobs of a relayed combine, in order. NumberOwnTokens comes second. A lane sums its island's
// rows for the tokens of the same lane on every island.
#pragma once

#include "kernels/relay/moe_room.h"

namespace commd::relay {

struct ReadOwnIds : MoeCall {
  static constexpr bool kPerThread = true;
  [[nodiscard]] std::int64_t items() const { return op.tokens; }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup /*thread group*/, std::int64_t token) const {
    std::uint64_t served_by = 0;
    for (int k = 0; k < op.top_k; ++k) {
      const int index = static_cast<int>(token) * op.top_k + k;
      std::int64_t seen = 0;
      const int expert = plan.ids.read(index, seen);
      if (expert == ExpertIds::kBad) refuse(FaultKind::kStaleHandle);
      if (expert >= 0) served_by |= std::uint64_t{1} << island_of(expert);
      if (op.weighting != Weighting::kGiven) continue;
      const GivenChoice given = read_given(op, plan, index);
      if (given.other_id != ExpertIds::kNone)
        refuse(FaultKind::kOtherChoice, token, given.other_id);
      for (int to = 0; to < islands(); ++to)
        at<std::int32_t>(room.outbox(to))[index] = given.weight_bits;
    }
    at<std::uint64_t>(room.own_islands)[token] = served_by;
  }
};

/// An entry is island * max_tokens + token.
struct Departure : MoeCall {
  /// What one of the island's ranks has given to the call.
  struct Holding {
    const std::int32_t* choice_rows;
    const std::int32_t* choice_weights;
    const std::byte* input;
    int rows;
    int max_tokens;
  };
  Holding holdings[kMaxRanks];

  [[nodiscard]] std::int64_t entries() const { return std::int64_t{islands()} * op.max_tokens; }
  [[nodiscard]] COMMD_HOST_DEVICE Term* terms_of(std::int64_t entry) const {
    return at<Term>(room.all_choices) + entry * op.top_k;
  }
  [[nodiscard]] COMMD_HOST_DEVICE int pieces() const {
    return ceil_div(plan.input_bytes, int{kPieceBytes});
  }
  [[nodiscard]] COMMD_HOST_DEVICE int piece_bytes(int start) const {
    return lesser(plan.input_bytes - start, int{kPieceBytes});
  }
};

struct FindTerms : Departure {
  static constexpr bool kPerThread = true;
  [[nodiscard]] std::int64_t items() const { return entries() * op.top_k; }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup /*thread group*/, std::int64_t item) const {
    const auto k = static_cast<int>(item % op.top_k);
    const auto token = static_cast<int>(item / op.top_k % op.max_tokens);
    const int source = static_cast<int>(item / op.top_k / op.max_tokens) * room.topology.lanes +
                       room.topology.lane_of(op.rank);
    const int tokens =
        load_sys(op.as<std::int32_t>(MoeOp::kOldHandle)[plan.handle.rank_tokens + source]);
    Term term{};
    for (int lane = 0; token < tokens && lane < room.topology.lanes; ++lane) {
      const Holding& holding = holdings[lane];
      if (token >= holding.max_tokens) return refuse(FaultKind::kStaleHandle);
      const int choice = (source * holding.max_tokens + token) * op.top_k + k;
      const int marked = load_sys(holding.choice_rows[choice]);
      const int row = marked & ~HandleLayout::kRepeat;
      if (row < 0 || (row != marked && op.weighting == Weighting::kNone)) continue;
      if (row >= holding.rows) return refuse(FaultKind::kStaleHandle);
      term = {holding.input + std::int64_t{row} * plan.input_bytes,
              op.weighting == Weighting::kDispatched
                  ? float_of(load_sys(holding.choice_weights[choice]))
                  : 1.0F};
    }
    terms_of(0)[item] = term;
  }
};

struct NumberParts : Departure {
  [[nodiscard]] std::int64_t items() const { return islands(); }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t to) const {
    const std::int64_t start = to * op.max_tokens;
    const int count = threads.number(
        op.max_tokens,
        [&](int token) {
          bool has_part = false;
          for (int k = 0; k < op.top_k; ++k) has_part |= terms_of(start + token)[k].row != nullptr;
          return has_part;
        },
        [&](int token, int place) { at<std::int32_t>(room.part_places)[start + token] = place; });
    if (threads.lane() == 0) tally->parts[to] = count;
  }
};

/// Given weights must have crossed.
struct SumTerms : Departure {
  [[nodiscard]] std::int64_t items() const { return entries() * pieces(); }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t item) const {
    const std::int64_t entry = item / pieces();
    const int start = static_cast<int>(item % pieces()) * kPieceBytes;
    const auto to = static_cast<int>(entry / op.max_tokens);
    const std::int64_t place = at<std::int32_t>(room.part_places)[entry];
    if (place < 0 || scratch().failed != 0) return;
    const std::int32_t* given =
        at<std::int32_t>(room.inbox(to, island())) + entry % op.max_tokens * op.top_k;
    const bool is_given = op.weighting == Weighting::kGiven;
    std::byte* part = at<std::byte>(room.outbox(to) + room.parts_offset());
    threads.sum(op.dtype, piece_bytes(start), part + place * plan.record_bytes + start,
                [&](auto add) {
                  for (int k = 0; k < op.top_k; ++k) {
                    const Term term = terms_of(entry)[k];
                    if (term.row == nullptr || (is_given && given[k] == kLeftOut)) continue;
                    add(term.row + start, is_given ? float_of(given[k]) : term.weight);
                  }
                });
  }
};

struct SumIslands : Departure {
  [[nodiscard]] std::int64_t items() const { return std::int64_t{op.tokens} * pieces(); }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup threads, std::int64_t item) const {
    const std::int64_t token = item / pieces();
    const int start = static_cast<int>(item % pieces()) * kPieceBytes;
    const std::int64_t offset = token * plan.input_bytes + start;
    threads.sum(op.dtype, piece_bytes(start), op.at[MoeOp::kOutput] + offset, [&](auto add) {
      for (int bias = MoeOp::kInput + 1; bias <= MoeOp::kInput + 2; ++bias) {
        if (op.at[bias] != nullptr) add(op.at[bias] + offset, 1.0F);
      }
      for (int from = 0; from < islands(); ++from) {
        const std::int64_t place = own_place(from, token);
        if (place < 0) continue;
        add(at<std::byte>(room.inbox(from, island()) + room.parts_offset() +
                          place * plan.record_bytes + start),
            1.0F);
      }
    });
  }
};

}  // namespace commd::relay
