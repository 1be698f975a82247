// Reading what peers and the caller have left in memory, none of which is trusted.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/moe/plan.h"

namespace commd {

/// What a rank has read of a peer's Offer, with addresses for offsets.
struct Source {
  const std::byte* table;
  const std::byte* rows;
  Chunk chunk;  ///< Of the tokens that the rows are for.
  int tokens;   ///< The peer's own.
  int arena_rows;
  std::uint32_t new_stamp;

  /// Of a rank that is no member.
  static COMMD_HOST_DEVICE Source none() { return {nullptr, nullptr, Chunk(0, 0, {}, 1), 0, 0, 0}; }

  [[nodiscard]] COMMD_HOST_DEVICE bool is_in_place() const { return chunk.ring_tokens == 0; }

  /// For a dispatch.
  [[nodiscard]] COMMD_HOST_DEVICE Choice choice(int index) const {
    const std::uint64_t bits = load_sys(reinterpret_cast<const std::uint64_t*>(table)[index]);
    return {static_cast<std::int32_t>(bits), float_of(bits >> 32)};
  }

  /// For a combine: sets `part` if the peer has one for token `index` of the chunk. False if it
  /// names a row that is not there.
  COMMD_HOST_DEVICE bool find_part(int index, int record_bytes, const std::byte*& part) const {
    const int row = load_sys(reinterpret_cast<const std::int32_t*>(table)[chunk.first + index]);
    if (is_in_place() && row >= arena_rows) return false;
    if (row >= 0)
      part = rows + std::int64_t{is_in_place() ? row : chunk.place(index)} * record_bytes;
    return true;
  }
};

/// Why a peer's call does not go with this one, or kNone; kMasked if the peer has other members.
COMMD_HOST_DEVICE inline FaultKind compare_offer(const MoeOp& op, const MoePlan& plan,
                                                 const Group& group, std::uint32_t stamp,
                                                 RankSet members, const Offer& offer) {
  if (offer.members != members) return group.elastic ? FaultKind::kMasked : FaultKind::kBadOffer;
  if (offer.planes != plan.offer.planes)
    return op.kind == OpKind::kPrefetch ? FaultKind::kOtherWeights : FaultKind::kOtherPayload;
  // A peer whose handle is unfit judges that itself; its dispatch may have been spoiled in a retry.
  if (offer.stamp != stamp)
    return op.shrinks && group.elastic && offer.stamp == 0 ? FaultKind::kMasked
                                                           : FaultKind::kStaleHandle;
  if (offer.tokens <= op.max_tokens) return FaultKind::kNone;
  return op.kind == OpKind::kCombine ? FaultKind::kStaleHandle : FaultKind::kTooManyTokens;
}

/// Checks an offer from `peer` that has been copied out of the slot, and fills in `source`.
/// Returns the fault's kind if it cannot be followed.
COMMD_HOST_DEVICE inline FaultKind follow_offer(const MoeOp& op, const MoePlan& plan,
                                                const Group& group, const PeerArenas& arenas,
                                                const Slot& slot, int peer, int block,
                                                std::uint32_t stamp, RankSet members,
                                                const Offer& offer, Source& source) {
  const FaultKind kind = compare_offer(op, plan, group, stamp, members, offer);
  if (kind != FaultKind::kNone) return kind;

  const bool combines = op.kind == OpKind::kCombine;
  const RankStatus& status = group.status->ranks[group.rank];
  const auto in_slot = [&](std::int64_t offset, std::int64_t bytes) {
    return is_mapped(offset, bytes, group.slot_bytes, status.mapped_slot_bytes);
  };
  const int tokens = combines ? op.tokens : offer.tokens;
  const std::int64_t choices = std::int64_t{offer.tokens} * op.top_k;
  const bool in_place = combines && offer.ring_tokens == 0;
  const bool sound =
      offer.tokens >= 0 && (offer.ring_tokens > 0 || in_place) &&
      in_slot(offer.table_offset, combines ? std::int64_t{tokens} * 4 : choices * 8) &&
      (op.weighting != Weighting::kGiven || in_slot(kMoeTablesOffset, choices * 4)) &&
      (in_place ? is_mapped(offer.rows_offset, std::int64_t{offer.arena_rows} * plan.record_bytes,
                            arenas.bytes, status.mapped_arena_bytes)
                : in_slot(offer.rows_offset,
                          Chunk::places(tokens, plan.blocks.value, offer.ring_tokens) *
                              plan.record_bytes));
  if (!sound) return FaultKind::kBadOffer;
  const auto* base = reinterpret_cast<const std::byte*>(&slot);
  source = {base + offer.table_offset,
            (in_place ? arenas.bases[peer] : base) + offer.rows_offset,
            Chunk(tokens, block, plan.blocks, offer.ring_tokens),
            offer.tokens,
            offer.arena_rows,
            offer.new_stamp};
  return FaultKind::kNone;
}

/// Fails `round` for what follow_offer() found.
template <class Collective>
COMMD_HOST_DEVICE void refuse_offer(Collective& collective, const MoeOp& op, FaultKind kind,
                                    int peer, const Offer& offer) {
  if (kind == FaultKind::kMasked) return void(collective.spoil());
  collective.refuse(kind, only(peer) | (kind == FaultKind::kStaleHandle ? only(op.rank) : 0),
                    offer.tokens, op.max_tokens);
}

/// What a call has read of the handle that it was given.
struct GivenHandle {
  std::uint32_t stamp = 0;  ///< 0 unless it is fit for the call.
  RankSet members = 0;

  static COMMD_HOST_DEVICE GivenHandle read(const MoeOp& op, const MoePlan& plan) {
    const HandleHead* head = op.as<HandleHead>(MoeOp::kOldHandle);
    if (head == nullptr) return {};
    const std::uint32_t stamp = load_sys(head->stamp);
    const RankSet members = load_sys(head->members);
    return {load_sys(head->seal) == plan.seal ? stamp : 0, members};
  }

  [[nodiscard]] COMMD_HOST_DEVICE bool fits(const MoeOp& op, RankSet now) const {
    const RankSet needed = op.shrinks ? members & now : members;
    return op.at[MoeOp::kOldHandle] == nullptr || (stamp != 0 && needed == now);
  }

  /// kNone, kStaleHandle, or kMasked if a rank has dropped out since the dispatch began.
  [[nodiscard]] COMMD_HOST_DEVICE FaultKind judge(const MoeOp& op, RankSet now) const {
    if (fits(op, now)) return FaultKind::kNone;
    const bool had_more = (stamp != 0 || members == HandleHead::kSpoiled) && (now & ~members) == 0;
    return had_more && now != first_ranks(op.world_size) ? FaultKind::kMasked
                                                         : FaultKind::kStaleHandle;
  }
};

/// For a prefetch: the weights of `expert` in its owner's arena, or null if that is no member.
COMMD_HOST_DEVICE inline const std::byte* find_expert(const MoeOp& op, const MoePlan& plan,
                                                      const PeerArenas& arenas, RankSet members,
                                                      int expert) {
  const int owner = plan.ranges.owner(expert);
  if (!includes(members, owner)) return nullptr;
  return arenas.bases[owner] + plan.weights_offset +
         (expert - plan.ranges.first(owner)) * op.expert_bytes();
}

/// A row of a combine's input, and what it is multiplied by.
struct WeightedRow {
  int row;  ///< Negative if there is none. It may be too large.
  float weight;
};

/// As a given weight's bits, which are a NaN's, or as a Share's row: the combine leaves it out.
inline constexpr std::int32_t kLeftOut = -2;

/// What a combine shows its peers for one of its own choices.
struct GivenChoice {
  std::int32_t weight_bits;
  std::int64_t other_id = ExpertIds::kNone;  ///< An id that is not the one which was dispatched.
};

COMMD_HOST_DEVICE inline GivenChoice read_given(const MoeOp& op, const MoePlan& plan, int index) {
  std::int32_t bits = op.as<std::int32_t>(MoeOp::kWeights)[index];
  if (bits == kLeftOut) bits = 0x7FFFFFFF;
  if (op.at[MoeOp::kIds] == nullptr) return {bits};
  const std::int64_t id = op.wide_ids ? op.as<std::int64_t>(MoeOp::kIds)[index]
                                      : op.as<std::int32_t>(MoeOp::kIds)[index];
  const std::int32_t sent = op.as<std::int32_t>(MoeOp::kOldHandle)[plan.handle.own_ids + index];
  if (id == ExpertIds::kNone || sent == ExpertIds::kNone) return {kLeftOut};
  return {bits, id == sent ? ExpertIds::kNone : id};
}

/// What a choice adds to this rank's part, if HandleLayout::choice_rows has `row` for it.
COMMD_HOST_DEVICE inline WeightedRow weigh_row(Weighting weighting, int row,
                                               std::int32_t weight_bits) {
  if (weighting == Weighting::kNone) return {(row & HandleLayout::kRepeat) == 0 ? row : -1, 1};
  if (weighting == Weighting::kGiven && weight_bits == kLeftOut)
    return {row < 0 ? -1 : kLeftOut, 0};
  return {row & ~HandleLayout::kRepeat, float_of(weight_bits)};
}

/// What choice `k` of a token of `peer`, whose slot is `slot`, adds to this rank's part.
COMMD_HOST_DEVICE inline WeightedRow read_weighted_row(const MoeOp& op, const MoePlan& plan,
                                                       const Slot& slot, int peer, int token,
                                                       int k) {
  const std::int32_t* handle = op.as<std::int32_t>(MoeOp::kOldHandle);
  const int choice = (peer * op.max_tokens + token) * op.top_k + k;
  const int row = load_sys(handle[plan.handle.choice_rows + choice]);
  if (op.weighting == Weighting::kNone) return weigh_row(op.weighting, row, 0);
  const auto* given = reinterpret_cast<const std::int32_t*>(&slot) + kMoeTablesOffset / 4;
  const std::int32_t weight =
      load_sys(op.weighting == Weighting::kGiven ? given[token * op.top_k + k]
                                                 : handle[plan.handle.choice_weights + choice]);
  return weigh_row(op.weighting, row, weight);
}

}  // namespace commd
