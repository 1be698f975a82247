#include <sys/eventfd.h>

#include <cstring>

#include "client/launch/launcher.h"
#include "client/launch/staging.h"
#include "kernels/all_reduce/host.h"
#include "kernels/all_reduce/host_rows.h"
#include "kernels/core/host_collective.h"
#include "kernels/core/host_formats.h"
#include "kernels/core/host_wait.h"
#include "kernels/moe/host.h"

namespace commd::client {
namespace {

void copy(const Transfers& transfers, const RowsInUse& in_use) {
  for (const Transfer& transfer : transfers) {
    for (int index = 0; index < in_use.parts_of(transfer); ++index) {
      const Transfer part = in_use.part_of(transfer, index);
      std::memcpy(part.to, part.from, part.bytes);
    }
  }
}

class HostLauncher final : public Launcher {
 public:
  explicit HostLauncher(const RankMemory& memory) : memory_(memory) {}

  bool run(const AllReduceOp& op, const Capacity& capacity, void* /*stream*/) override {
    bool ok = true;
    if (memory_.is_inline()) {
      ok = host::run_all_reduce(op, memory_.group_for(capacity));
    } else {
      for_each_handoff(memory_, capacity, op,
                       [&](const Handoff& handoff) { ok = ok && hand_off(handoff); });
      if (!ok) host::poison_outputs(op);
    }
    // The cause has been reported, unless a peer wrote over the page.
    if (!ok) memory_.report(FaultKind::kNone);
    return ok;
  }

  bool run(const MoeCall& call, Half half, void* /*stream*/) override {
    if (half == Half::kSend) return true;
    if (call.handoff ? hand_off(*call.handoff)
                     : host::run_moe(call.op, call.plan, call.group, call.arenas))
      return true;
    if (call.handoff) host::poison_outputs(call.op);
    memory_.report(FaultKind::kNone);
    return false;
  }

  bool run(const TokenCountsOp& op, void* /*stream*/) override {
    host::count_tokens(op, memory_.group);
    return !memory_.status().aborted();
  }

  void poison_outputs(const MoeOp& op, void* /*stream*/) override { host::poison_outputs(op); }
  void write(void* to, std::span<const std::int32_t> from, void* /*stream*/) override {
    std::memcpy(to, from.data(), from.size_bytes());
  }
  void read_mask(std::int32_t* masked, void* /*stream*/) override {
    const RankSet masked_ranks = memory_.status().rank_mask().masked_ranks();
    for (int rank = 0; rank < memory_.group.world_size; ++rank)
      masked[rank] = includes(masked_ranks, rank) ? 1 : 0;
  }
  void follow(void* /*stream*/) override {}
  void reject(void* /*stream*/) override { host::count_rejection(memory_.group); }

  [[nodiscard]] bool fits(const AllReduceOp& op, const Capacity& capacity) const override {
    return memory_.is_inline() || op.tokens <= rows_per_handoff(capacity, op);
  }
  std::uint64_t order_gate(GateOrder order) override { return memory_.group.gate->obey(order); }

  // Operations end within run().
  [[nodiscard]] bool is_capturing(void* /*stream*/) const override { return false; }
  [[nodiscard]] bool has_queued_calls() const override { return false; }
  void synchronize(void* /*stream*/) override {}
  bool drain() override { return true; }

 private:
  [[nodiscard]] bool finalize(const Finalizing& work, const Waiter& waiter) const {
    if (work.tokens == 0) return true;
    [[maybe_unused]] const host::DefaultArithmetic arithmetic;
    const auto bad =
        host::finalize_rows(work.experts, work.dtype, work.tokens, work.hidden, work.to);
    if (bad) {
      memory_.status().report(
          Reporter::client(waiter.rank),
          waiter.fault(FaultKind::kBadRow, only(waiter.rank), bad->token, bad->row));
    }
    return !bad;
  }

  [[nodiscard]] bool hand_off(Handoff handoff) const {
    const host::Visit visit(memory_.group, handoff.post.signature, handoff.input_bytes,
                            handoff.extent_bytes);
    if (!visit.admitted()) return false;
    const Waiter& waiter = visit.waiter();
    handoff.post.signature = waiter.signature;
    Mailbox& mailbox = memory_.mailbox();

    copy(handoff.inputs, handoff.in_use);
    if (!finalize(handoff.finalizing, waiter)) return false;
    mailbox.write(waiter.operation, handoff.post);
    eventfd_write(memory_.doorbell.fd().get(), 1);
    const auto number = static_cast<std::uint32_t>(waiter.operation);
    const auto await = [&](auto keep_waiting) {
      return host::wait_for_change(mailbox.completed, number - 1, mailbox.sleepers, keep_waiting);
    };
    SharedPage& page = memory_.page.host();
    const bool completed =
        await([&](std::uint64_t waited_ns) { return may_await_daemon(page, waiter, waited_ns); }) ||
        (page.is_running(number) &&
         await([](std::uint64_t waited_ns) { return waited_ns < SharedPage::kGraceNs; }));
    if (!completed || load_sys(mailbox.completed) != number) return false;
    copy(handoff.outputs, handoff.in_use);
    handoff.scales.run(0, 1);
    visit.note_success();
    return true;
  }

  const RankMemory& memory_;
};

}  // namespace

std::unique_ptr<Launcher> make_host_launcher(RankMemory& memory) {
  return std::make_unique<HostLauncher>(memory);
}

}  // namespace commd::client
