// A balanced dispatch's plan, and the prefetch of the experts that it lends, on the CPU.
#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "kernels/moe/balance.h"
#include "kernels/moe/host_link.h"
#include "kernels/moe/outputs.h"

namespace commd::host {
namespace {

struct Alone {
  static int threads() { return 0; }
  static int groups() { return 1; }
  static int lane() { return 0; }
  static int lanes() { return 1; }
  static void sync() {}
  static void sync_group() {}
  static unsigned most(unsigned value) { return value; }
  static int sum(int value) { return value; }
  static int sum_so_far(int value) { return value; }
};

}  // namespace

void balance(Link& link) {
  const MoeOp& op = link.op;
  const MoePlan& plan = link.plan;
  const auto counts_in = [&](int owner, std::int64_t source) {
    return link.in_slot<MoeSlot>(owner, 0)->counts + source * plan.counts_stride;
  };

  std::vector<int> experts(static_cast<std::size_t>(op.tokens) * op.top_k);
  std::vector<int> numbers(experts.size());
  std::vector<std::int32_t> counts(op.experts);
  std::vector<int> last_tokens(op.experts, -1);
  for (int index = 0; index < std::ssize(experts); ++index) {
    int& expert = experts[index];
    if (!link.read_expert(index, expert)) return;
    if (expert < 0) continue;
    // A token that names an expert twice has one row there.
    if (last_tokens[expert] != index / op.top_k) ++counts[expert];
    last_tokens[expert] = index / op.top_k;
    numbers[index] = counts[expert] - 1;
  }
  for (int peer = 0; peer < op.world_size; ++peer) {
    if (link.collective.has(peer)) std::ranges::copy(counts, counts_in(peer, op.rank));
  }
  if (!link.trade_offers()) return;

  const auto made = std::make_unique<BalancePlan>();
  made->make(Alone(), op, plan, link.collective.members(),
             [&](int source, int expert) { return load_sys(counts_in(op.rank, source)[expert]); });
  std::int32_t* ids = op.as<std::int32_t>(MoeOp::kHandle) + plan.handle.own_ids;
  for (std::size_t i = 0; i < experts.size(); ++i)
    ids[i] = experts[i] < 0 ? ExpertIds::kNone : made->group_of(op, plan, experts[i], numbers[i]);
  for (int local = 0; local < plan.local_experts; ++local)
    note_tokens(op, plan, link.group, local, made->total(plan.first_expert + local));
  const int rows = made->describe(Alone(), op, plan);
  if (rows > op.rows)
    return void(link.collective.refuse(FaultKind::kTooManyRows, only(op.rank), rows, op.rows));
  *op.as<HandleHead>(MoeOp::kHandle) = {link.new_stamp(), plan.seal, rows,
                                        link.collective.members()};
}

void prefetch(Link& link) {
  const MoeOp& op = link.op;
  if (!link.trade_offers()) return;
  for (int slot = 0; slot < op.slots; ++slot) {
    std::int64_t seen = 0;
    const int expert = link.plan.ids.read(slot, seen);
    if (expert == ExpertIds::kBad)
      return void(link.collective.refuse(FaultKind::kBadExpert, only(op.rank), slot, seen));
    if (expert < 0) continue;
    std::byte* to = op.at[MoeOp::kOutput] + slot * op.expert_bytes();
    if (const auto* from =
            find_expert(op, link.plan, link.arenas, link.collective.members(), expert)) {
      std::memmove(to, from, op.expert_bytes());
    } else {
      std::memset(to, op.poison(MoeOp::kOutput), op.expert_bytes());
    }
  }
}

}  // namespace commd::host
