// The kernels' part in the protocol between workers and the daemon. They compute nothing.
#include <fmt/core.h>
#include <unistd.h>

#include <cstring>

#include "client/handoff/handoff_kernels.h"
#include "kernels/all_reduce/operands.h"
#include "kernels/all_reduce/plan.h"
#include "kernels/core/collective_args.h"
#include "kernels/moe/plan.h"
#include "tests/fake_gpus/node.h"
#include "tests/fake_gpus/streams.h"

namespace fake {
namespace {

using namespace commd;  // NOLINT(google-build-using-namespace)

constexpr std::uint64_t kOperation = GateState::kOperation;

template <class Type>
const Type& as(const void* argument) {
  return *static_cast<const Type*>(argument);
}

// How the kernels' own arguments begin. Their headers are only for nvcc.
struct AllReduceArgs {
  gpu::CollectiveArgs collective;
  gpu::Plan plan;
  AllReduceOp op;
};
struct MoeArgs {
  gpu::CollectiveArgs collective;
  MoeOp op;
  MoePlan plan;
  PeerArenas arenas;
};

void require_group(int gpu, const Group& group) {
  require_access(gpu, group.gate, "the gate");
  require_access(gpu, group.status, "the status page");
}

Work order_gate(const Group& group, GateOrder order, std::uint32_t* to_clear) {
  return [=] {
    if (to_clear != nullptr) store_sys(*to_clear, 0U);
    if (order.action != GateOrder::kFollowMask)
      store_sys(group.status->ranks[group.rank].gate_answer, group.gate->obey(order));
  };
}

Work collective(int gpu, const gpu::CollectiveArgs& args) {
  const Group& group = args.group;
  require_group(gpu, group);
  for (int peer = 0; peer < group.world_size; ++peer) {
    for (const int parity : {0, 1}) {
      if (!includes(group.status->rank_mask().masked_ranks(), peer))
        require_access(gpu, &group.slot(peer, parity), "a slot");
    }
  }
  if (group.multicast != nullptr) require_access(gpu, group.multicast, "the multicast address");
  return [args] {
    fetch_add(args.group.gate->state, kOperation);
    fetch_add(args.group.gate->exits, kOperation);
    const Completion& completion = args.completion;
    if (completion.shares != nullptr) fetch_add(*completion.shares, kOperation);
    if (completion.answer != nullptr)
      store_sys(*completion.answer, std::uint64_t{1} << 32 | completion.number);
  };
}

Work post(const gpu::HandoffArgs& args) {
  return [args] {
    Gate& gate = *args.group.gate;
    Mailbox& mailbox = args.page->mailboxes[args.group.rank];
    const std::uint64_t operation = GateState{fetch_add(gate.state, kOperation)}.operation();
    for (int word = 0; word < args.post_words; ++word)
      store_sys(mailbox.words[word], Tagged::make(operation, args.handoff.post.words[word]));
    mailbox.header.write(operation, args.handoff.post.signature);
    while (args.spin && load_sys(gate.completed) != operation * kOperation &&
           !args.group.status->stops(args.group.rank))
      usleep(100);
    if (args.post_finishes) fetch_add(gate.exits, kOperation);
  };
}

Work finish(const gpu::HandoffArgs& args) {
  return [args] {
    fetch_add(args.group.gate->exits, kOperation);
    store_sys(args.page->mailboxes[args.group.rank].wake, 0U);
  };
}

Work probe_peer(int gpu, std::byte* to, const std::byte* from) {
  require_access(gpu, to, "the probe's target");
  require_access(gpu, from, "the probe's source");
  const int owner = find_range(to).value_or(Range{}).owner;
  if (setting("LOST") == fmt::format("{},{}", gpu, owner)) return [] {};
  return [=] { std::memcpy(to, from, gpu::kProbeBytes); };
}

}  // namespace

Work act_out(const std::string& kernel, void** arguments, int gpu) {
  const auto is = [&](const char* name) { return kernel.find(name) != std::string::npos; };
  if (is("::order_gate(")) {
    require_group(gpu, as<Group>(arguments[0]));
    return order_gate(as<Group>(arguments[0]), as<GateOrder>(arguments[1]),
                      as<std::uint32_t*>(arguments[2]));
  }
  if (is("::probe_peer("))
    return probe_peer(gpu, as<std::byte*>(arguments[0]), as<std::byte*>(arguments[1]));
  if (is("::probe_multicast("))
    require_access(gpu, as<Group>(arguments[0]).multicast, "the multicast address");
  if (is("HandoffArgs)")) {
    const auto& args = as<gpu::HandoffArgs>(arguments[0]);
    require_group(gpu, args.group);
    for (const Transfer& output : args.handoff.outputs)
      require_access(gpu, output.from, "an output");
    if (is("::post<")) return post(args);
    if (is("::finish(")) return finish(args);
  }
  if (is("AllReduceArgs)") || is("InPlaceArgs)")) {
    const auto& args = as<AllReduceArgs>(arguments[0]);
    for_each_operand(args.op, [&](const std::byte* data, const Operand& operand) {
      if (data != nullptr && operand.count > 0) require_access(gpu, data, operand.name);
    });
    return collective(gpu, args.collective);
  }
  if (is("MoeArgs)")) {
    const auto& args = as<MoeArgs>(arguments[0]);
    for (const std::byte* data : args.op.at) {
      if (data != nullptr) require_access(gpu, data, "an operand");
    }
    for (const std::byte* arena : args.arenas.bases) {
      if (find_range(arena)) require_access(gpu, arena, "a peer's arena");
    }
    return collective(gpu, args.collective);
  }
  return [] {};
}

}  // namespace fake
