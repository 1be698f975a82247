#include <bit>
#include <cstring>
#include <utility>

#include "kernels/moe/host_link.h"
#include "kernels/moe/host_records.h"
#include "kernels/moe/outputs.h"
#include "kernels/quant/host.h"

namespace commd::host {
namespace {

class Dispatch {
 public:
  explicit Dispatch(Link& link) : link_(link), op_(link.op), plan_(link.plan) {}

  void run() {
    if (!write_table()) return;
    if (op_.needs_tensor_largest()) find_largest();
    stage(0);
    if (!link_.trade_offers() || !place_runs() || op_.kind == OpKind::kCountRows) return;
    link_.stream([&](int first) { stage(first); }, [&](int first) { pull(first); });
  }

 private:
  struct Token {
    std::array<Choice, kMaxTopK> choices;
    std::array<int, kMaxTopK> locals;  // -1 for another rank's expert.
    std::array<int, kMaxTopK> firsts;  // The first choice with the same expert.
    int first_local;
  };

  [[nodiscard]] std::int32_t* handle() const { return op_.as<std::int32_t>(MoeOp::kHandle); }

  /// The next row for tokens from `source`: of the rank (column 0), or of an expert.
  int& cursor(int source, int column) { return cursors_.at(source * plan_.columns + column); }

  bool write_table() {
    auto* table = link_.in_slot<Choice>(op_.rank, plan_.offer.table_offset);
    for (int index = 0; index < op_.tokens * op_.top_k; ++index) {
      int expert = 0;
      if (!link_.read_expert(index, expert)) return false;
      table[index] = {expert, weight_of(op_, index)};
      if (op_.kind == OpKind::kDispatch) handle()[plan_.handle.own_ids + index] = expert;
    }
    return true;
  }

  void find_largest() {
    for (std::int64_t token = 0; token < op_.tokens; ++token) {
      if (!is_routed(plan_.ids, op_.top_k, token)) continue;
      const std::byte* row = op_.at[MoeOp::kInput] + token * plan_.input_bytes;
      largest_ = std::max(largest_, quant::find_largest(op_.dtype, row, op_.hidden));
    }
  }

  void stage(int first) const {
    const Chunk chunk(op_.tokens, 0, {}, plan_.offer.ring_tokens);
    for (std::int64_t token = first; token < link_.wave_end(first, op_.tokens); ++token) {
      std::byte* record = link_.in_slot<std::byte>(op_.rank, plan_.offer.rows_offset) +
                          std::int64_t{chunk.place(static_cast<int>(token))} * plan_.record_bytes;
      write_record(op_, plan_, token, largest_, record);
    }
  }

  [[nodiscard]] Token read_token(const Source& source, int index) const {
    Token token;
    token.first_local = -1;
    for (int k = 0; k < op_.top_k; ++k) {
      const Choice choice = token.choices[k] = source.choice(index * op_.top_k + k);
      token.locals[k] = plan_.local_of(choice.expert);
      token.firsts[k] = 0;
      while (token.choices[token.firsts[k]].expert != choice.expert) ++token.firsts[k];
      if (token.first_local < 0 && token.locals[k] >= 0) token.first_local = k;
    }
    return token;
  }

  void count(int peer) {
    const Source& source = link_.sources.at(peer);
    for (int index = 0; index < source.tokens; ++index) {
      const Token token = read_token(source, index);
      if (token.first_local >= 0) ++cursor(peer, 0);
      for (int k = 0; k < op_.top_k; ++k) {
        if (token.locals[k] >= 0 && token.firsts[k] == k) ++cursor(peer, 1 + token.locals[k]);
      }
    }
  }

  /// Turns a column's counts into first rows, from `start`. Returns their sum.
  int accumulate(int column, std::int64_t start) {
    int total = 0;
    for (int peer = 0; peer < op_.world_size; ++peer)
      total += std::exchange(cursor(peer, column), static_cast<int>(start + total));
    return total;
  }

  bool place_runs() {
    HandleHead head{link_.new_stamp(), plan_.seal, 0, link_.collective.members()};
    for (int peer = 0; peer < op_.world_size; ++peer) {
      count(peer);
      head.rank_rows[peer] = cursor(peer, 0);
      head.rank_tokens[peer] = link_.sources.at(peer).tokens;
    }
    const auto leave_unused = [&](std::int64_t begin, std::int64_t end) {
      mark_unused(op_, begin, lesser<std::int64_t>(end, op_.rows), 0, 1);
    };

    const bool batched = op_.layout == Layout::kBatched;
    std::int64_t start = 0;
    std::int64_t expert_rows = 0;
    for (int local = 0; local < plan_.local_experts; ++local) {
      const int rows = accumulate(1 + local, start);
      handle()[plan_.handle.expert_rows + local] = rows;
      note_tokens(op_, plan_, link_.group, local, rows);
      handle()[plan_.handle.expert_offsets + local] = static_cast<int>(start);
      const int run_rows = batched ? plan_.run_rows : round_up(rows, op_.alignment);
      if (op_.is_expanded()) leave_unused(start + rows, start + run_rows);
      expert_rows += round_up(rows, op_.alignment);
      start += run_rows;
    }
    handle()[plan_.handle.expert_offsets + plan_.local_experts] = static_cast<int>(start);

    const int tokens = accumulate(0, 0);
    const std::int64_t rows = op_.is_expanded() ? expert_rows : tokens;
    if (op_.lacks_room_for(rows))
      return link_.collective.refuse(FaultKind::kTooManyRows, only(op_.rank), rows, op_.rows);
    if (!op_.has_fixed_runs()) leave_unused(rows, op_.rows);
    for (int peer = 0; op_.layout == Layout::kRankMajor && peer < op_.world_size; ++peer) {
      const int first = cursor(peer, 0) = peer * op_.max_tokens;
      leave_unused(first + head.rank_rows[peer], first + op_.max_tokens);
    }
    head.rows = static_cast<int>(rows);
    std::memcpy(handle(), &head, sizeof head);
    return true;
  }

  void pull(int first) {
    for (int peer = 0; peer < op_.world_size; ++peer) {
      for (int index = first; index < link_.wave_end(first, link_.sources.at(peer).tokens); ++index)
        pull_token(peer, index);
    }
  }

  void pull_token(int peer, int index) {
    const Source& source = link_.sources.at(peer);
    const Token token = read_token(source, index);
    const int entry = peer * op_.max_tokens + index;
    std::array<std::int32_t, kMaxTopK> rows{};
    for (int k = 0; k < op_.top_k; ++k) {
      const int local = token.locals[k];
      const int first = op_.is_expanded() ? token.firsts[k] : token.first_local;
      if (local < 0 || first != k) {
        rows[k] = local < 0 ? -1 : rows[first] | HandleLayout::kRepeat;
        continue;
      }
      const int row = rows[k] = cursor(peer, op_.is_expanded() ? 1 + local : 0)++;
      if (row >= op_.rows) return void(link_.collective.refuse(FaultKind::kBadOffer, only(peer)));
      read_record(op_, plan_,
                  source.rows + std::int64_t{source.chunk.place(index)} * plan_.record_bytes, row,
                  multiplier_of(op_, token.choices[k].expert));
      store_if_wanted(op_, MoeOp::kSources, row, entry);
      store_choices(token, k, row);
    }
    handle()[plan_.handle.token_rows + entry] =
        token.first_local < 0 ? -1 : rows[token.first_local];
    for (int k = 0; k < op_.top_k; ++k) {
      handle()[plan_.handle.choice_rows + entry * op_.top_k + k] = rows[k];
      handle()[plan_.handle.choice_weights + entry * op_.top_k + k] =
          std::bit_cast<std::int32_t>(token.choices[k].weight);
    }
  }

  /// `first` is the first choice that has `row`.
  void store_choices(const Token& token, int first, int row) const {
    if (!op_.is_expanded()) {
      for (int k = 0; k < op_.top_k; ++k)
        store_choice(op_, row, k, token.choices[k], token.locals[k]);
      return;
    }
    float weight = token.choices[first].weight;
    for (int k = first + 1; k < op_.top_k; ++k) {
      if (token.firsts[k] == first) weight += token.choices[k].weight;
    }
    store_if_wanted(op_, MoeOp::kOutWeights, row, weight);
  }

  Link& link_;
  const MoeOp& op_;
  const MoePlan& plan_;
  std::uint32_t largest_ = 0;
  std::array<int, kMaxCounts> cursors_{};
};

}  // namespace

void dispatch(Link& link) { Dispatch(link).run(); }

}  // namespace commd::host
