#include "kernels/moe/host.h"

#include <cstring>

#include "kernels/core/host_formats.h"
#include "kernels/moe/host_link.h"
#include "kernels/moe/outputs.h"
#include "kernels/moe/retry.h"

namespace commd::host {
namespace {

void barrier(Link& link) { link.collective.barrier(); }

/// Follows a barrier that has not failed.
bool is_retry_wanted(const Group& group, const Collective& collective) {
  fence_system();
  for (int peer = 0; peer < group.world_size; ++peer) {
    if (has_asked_for_retry(group, collective.operation(), peer)) return true;
  }
  return false;
}

}  // namespace

bool Link::read_expert(int index, int& expert) const {
  std::int64_t seen = 0;
  expert = if_present(op, plan, group, collective.members(), plan.ids.read(index, seen));
  return expert != ExpertIds::kBad ||
         collective.refuse(FaultKind::kBadExpert, only(op.rank), index / op.top_k, seen);
}

bool Link::trade_offers() {
  const std::uint32_t own_stamp = HandleHead::make_stamp(collective.operation(), now_ns());
  for (int peer = 0; collective.ok() && peer < op.world_size; ++peer) {
    if (!collective.has(peer)) continue;
    Offer offer = plan.offer_to(peer);
    offer.stamp = handle.stamp;
    offer.new_stamp = own_stamp;
    offer.members = collective.members();
    in_slot<MoeSlot>(peer, 0)->signals[0][op.rank].offer = offer;
  }
  collective.barrier();
  for (int peer = 0; collective.ok() && peer < op.world_size; ++peer) {
    sources.at(peer) = Source::none();
    if (!collective.has(peer)) continue;
    const Offer offer = in_slot<MoeSlot>(op.rank, 0)->signals[0][peer].read_offer();
    const FaultKind kind =
        follow_offer(op, plan, group, arenas, collective.slot(peer), peer, 0, handle.stamp,
                     collective.members(), offer, sources.at(peer));
    if (kind != FaultKind::kNone) refuse_offer(collective, op, kind, peer, offer);
  }
  return collective.ok();
}

bool run_moe(const MoeOp& op, const MoePlan& plan, const Group& group, const PeerArenas& arenas) {
  // In the order of OpKind.
  constexpr std::array kRuns{dispatch, combine, dispatch, balance, prefetch, barrier};
  if (op.is_retry && load_sys(group.gate->retries) == 0) return true;
  [[maybe_unused]] const DefaultArithmetic arithmetic;
  Collective collective(group, op.signature(0), op.bytes(MoeOp::kInput), plan.extent_bytes);
  if (collective.ok()) {
    Link link{op, plan, group, arenas, collective};
    if (const FaultKind kind = link.handle.judge(op, collective.members());
        kind != FaultKind::kNone) {
      refuse_offer(collective, op, kind, op.rank, {});
    } else {
      kRuns.at(static_cast<int>(op.kind) - static_cast<int>(OpKind::kDispatch))(link);
    }
  }
  const bool spoiled = collective.pass_over();
  if (!collective.ok()) poison_outputs(op);
  if (spoiled) mark_handle_spoiled(op);
  for (int peer = 0; spoiled && op.shrinks && peer < group.world_size; ++peer) {
    if (collective.has(peer)) ask_for_retry(group, collective.operation(), peer);
  }
  const bool goes_on = collective.ok() || spoiled;
  if (op.kind == OpKind::kMoeBarrier)
    store_sys(group.gate->retries, goes_on && is_retry_wanted(group, collective) ? 1U : 0U);
  return goes_on;
}

void poison_outputs(const MoeOp& op) {
  for (int operand = MoeOp::kOutput; operand < MoeOp::kOperands; ++operand) {
    if (op.at[operand] != nullptr)
      std::memset(op.at[operand], op.poison(operand), op.poisoned_bytes(operand));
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
