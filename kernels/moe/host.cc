#include "kernels/moe/host.h"

#include <cstring>

#include "kernels/core/host_formats.h"
#include "kernels/moe/host_link.h"

namespace commd::host {

bool Link::trade_offers() {
  const std::uint32_t new_stamp = HandleHead::make_stamp(round.operation(), now_ns());
  for (int peer = 0; round.ok() && peer < op.world_size; ++peer) {
    Offer offer = plan.offer_to(peer);
    offer.stamp = stamp;
    offer.new_stamp = new_stamp;
    in_slot<MoeSlot>(peer, 0)->signals[0][op.rank].offer = offer;
  }
  round.barrier();
  for (int peer = 0; round.ok() && peer < op.world_size; ++peer) {
    const Offer offer = in_slot<MoeSlot>(op.rank, 0)->signals[0][peer].read_offer();
    const FaultKind kind = follow_offer(op, plan, group, arenas, round.slot(peer), peer, 0, stamp,
                                        offer, sources.at(peer));
    if (kind != FaultKind::kNone) refuse_offer(round, op, kind, peer, offer);
  }
  return round.ok();
}

bool run_moe(const MoeOp& op, const MoePlan& plan, const Group& group, const PeerArenas& arenas) {
  [[maybe_unused]] const DefaultArithmetic arithmetic;
  Round round(group, op.signature(0), op.bytes(MoeOp::kInput), plan.reach_bytes);
  if (round.ok()) {
    Link link{op, plan, group, arenas, round};
    if (op.at[MoeOp::kOldHandle] != nullptr && link.stamp == 0) {
      round.refuse(FaultKind::kStaleHandle, only(op.rank));
    } else {
      (op.kind == OpKind::kCombine ? combine : dispatch)(link);
    }
  }
  if (!round.ok()) poison_outputs(op);
  return round.ok();
}

void poison_outputs(const MoeOp& op) {
  for (int operand = MoeOp::kOutput; operand < MoeOp::kOperands; ++operand) {
    if (op.at[operand] != nullptr)
      std::memset(op.at[operand], MoeOp::poison(operand), op.poisoned_bytes(operand));
  }
}

void count_tokens(const TokenCountsOp& op, const Group& group) {
  const auto clear = [&] {
    for (int counter = 0; counter < op.counters(); ++counter) op.output(counter) = 0;
  };
  clear();
  std::int64_t seen = 0;
  for (int token = 0; token < op.tokens; ++token) {
    if (op.count(token, seen, [&](int counter) { ++op.output(counter); })) continue;
    const Waiter self{group.rank, group.world_size, 0, op.signature()};
    group.status->report(Reporter::kernel(group.rank),
                         self.fault(FaultKind::kBadExpert, only(group.rank), token, seen));
    if (op.in_rank != nullptr) std::memset(op.in_rank, 0, std::int64_t{op.tokens} * op.world_size);
    return clear();
  }
}

}  // namespace commd::host
