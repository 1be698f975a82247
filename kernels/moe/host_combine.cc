#include <span>

#include "kernels/moe/host_link.h"
#include "kernels/moe/host_records.h"

namespace commd::host {
namespace {

class Combine {
 public:
  explicit Combine(Link& link) : link_(link), op_(link.op), plan_(link.plan) {}

  void run() {
    if (!write_tables()) return;
    // The owners' weights must be there before anything is summed.
    const bool given = op_.weighting == Weighting::kGiven;
    if (!given) stage(0);
    if (!link_.trade_offers()) return;
    bool any_in_place = false;
    for (int peer = 0; peer < op_.world_size; ++peer) {
      if (!link_.collective.has(peer)) continue;
      if (link_.sources.at(peer).tokens != tokens_.at(peer)) return refuse(peer);
      any_in_place = any_in_place || link_.sources.at(peer).is_in_place();
    }
    if (given) stage(0);
    if (given && !link_.collective.barrier()) return;
    link_.stream([&](int first) { stage(first); }, [&](int first) { pull(first); });
    if (any_in_place && link_.collective.barrier()) link_.collective.observe_failure();
  }

 private:
  [[nodiscard]] std::int32_t handle(int word) const {
    return load_sys(op_.as<std::int32_t>(MoeOp::kOldHandle)[word]);
  }

  void refuse(int peer) const {
    link_.collective.refuse(FaultKind::kStaleHandle, only(op_.rank) | only(peer));
  }

  bool write_tables() {
    for (int peer = 0; peer < op_.world_size; ++peer) {
      const int tokens = tokens_.at(peer) =
          load_sys(op_.as<HandleHead>(MoeOp::kOldHandle)->rank_tokens[peer]);
      if (tokens < 0 || tokens > op_.max_tokens)
        return link_.collective.refuse(FaultKind::kStaleHandle, only(op_.rank));
      auto* table = link_.in_slot<std::int32_t>(op_.rank, plan_.offer_to(peer).table_offset);
      for (int token = 0; token < tokens; ++token)
        table[token] = handle(plan_.handle.token_rows + peer * op_.max_tokens + token);
    }
    for (int i = 0; op_.weighting == Weighting::kGiven && i < op_.tokens * op_.top_k; ++i) {
      const GivenChoice given = read_given(op_, plan_, i);
      link_.in_slot<std::int32_t>(op_.rank, kMoeTablesOffset)[i] = given.weight_bits;
      if (given.other_id != ExpertIds::kNone)
        return link_.collective.refuse(FaultKind::kOtherChoice, only(op_.rank), i / op_.top_k,
                                       given.other_id);
    }
    return true;
  }

  void stage(int first) const {
    for (int peer = 0; !plan_.is_in_place() && peer < op_.world_size; ++peer) {
      if (!link_.collective.has(peer)) continue;
      const Chunk chunk(tokens_.at(peer), 0, {}, plan_.offer.ring_tokens);
      auto* ring = link_.in_slot<std::byte>(op_.rank, plan_.offer_to(peer).rows_offset);
      for (int token = first; token < link_.wave_end(first, chunk.count); ++token)
        stage_token(peer, token, ring + std::int64_t{chunk.place(token)} * plan_.record_bytes);
    }
  }

  void stage_token(int peer, int token, std::byte* record) const {
    std::array<Term, kMaxTopK> terms;
    std::size_t count = 0;
    bool has_part = false;
    for (int k = 0; k < op_.top_k; ++k) {
      const WeightedRow share =
          read_weighted_row(op_, plan_, link_.collective.slot(peer), peer, token, k);
      if (share.row >= op_.rows) return refuse(op_.rank);
      has_part = has_part || share.row == kLeftOut;
      if (share.row >= 0)
        terms[count++] = {op_.at[MoeOp::kInput] + std::int64_t{share.row} * plan_.input_bytes,
                          share.weight};
    }
    if (has_part || count > 0)
      sum_terms(op_.dtype, std::span(terms).first(count), op_.hidden, record);
  }

  void pull(int first) const {
    for (int token = first; token < link_.wave_end(first, op_.tokens); ++token) {
      const std::int64_t offset = std::int64_t{token} * plan_.input_bytes;
      std::array<Term, 2 + kMaxRanks> terms;
      std::size_t count = 0;
      for (const std::byte* bias : {op_.at[MoeOp::kInput + 1], op_.at[MoeOp::kInput + 2]}) {
        if (bias != nullptr) terms[count++] = {bias + offset, 1};
      }
      for (int peer = 0; peer < op_.world_size; ++peer) {
        if (!link_.collective.has(peer)) continue;
        const std::byte* part = nullptr;
        if (!link_.sources.at(peer).find_part(token, plan_.record_bytes, part)) return refuse(peer);
        if (part != nullptr) terms[count++] = {part, 1};
      }
      sum_terms(op_.dtype, std::span(terms).first(count), op_.hidden,
                op_.at[MoeOp::kOutput] + offset);
    }
  }

  Link& link_;
  const MoeOp& op_;
  const MoePlan& plan_;
  std::array<int, kMaxRanks> tokens_{};
};

}  // namespace

void combine(Link& link) { Combine(link).run(); }

}  // namespace commd::host
