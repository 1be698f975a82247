#include <sys/eventfd.h>

#include <cstring>

#include "client/launcher.h"
#include "client/staging.h"
#include "kernels/all_reduce/host.h"
#include "kernels/core/host_round.h"
#include "kernels/core/host_wait.h"

namespace commd::client {
namespace {

void copy(std::span<const Transfer> transfers) {
  for (const Transfer& transfer : transfers) {
    if (transfer.needed()) std::memcpy(transfer.to, transfer.from, transfer.bytes);
  }
}

class HostLauncher final : public Launcher {
 public:
  explicit HostLauncher(const RankMemory& memory) : memory_(memory) {}

  void run(const AllReduceOp& op, void* /*stream*/) override {
    if (memory_.is_inline()) {
      host::run_all_reduce(op, memory_.group);
      return;
    }
    bool ok = true;
    for_each_handoff(*memory_.arena, op, false,
                     [&](const Handoff& handoff) { ok = ok && hand_off(handoff); });
    if (!ok) host::poison_outputs(op);
  }

  void reject(void* /*stream*/) override { host::count_rejection(memory_.group); }

  // Operations end within run(), so there is never one to wait for.
  bool close_gate() override {
    std::atomic_ref(memory_.group.gate->ticket) |= Ticket::kClosed;
    return true;
  }
  bool drain() override { return true; }

 private:
  [[nodiscard]] bool hand_off(Handoff handoff) const {
    const Group& group = memory_.group;
    const Ticket ticket = host::take_ticket(*group.gate);
    if (!ticket.open()) return false;
    handoff.post.signature = handoff.post.signature.after_rejections(ticket.rejections());
    const Waiter waiter{group.rank, group.world_size, ticket.operation(), handoff.post.signature};
    Mailbox& mailbox = memory_.mailbox(group.rank);

    copy(handoff.inputs);
    mailbox.write(waiter.operation, handoff.post);
    eventfd_write(memory_.doorbell.get(), 1);
    const auto number = static_cast<std::uint32_t>(waiter.operation);
    const auto await = [&](auto patient) {
      return host::wait_for_change(mailbox.completed, number - 1, mailbox.sleepers, patient);
    };
    SharedPage& page = memory_.page.host();
    const bool completed =
        await([&](std::uint64_t waited_ns) { return may_await_daemon(page, waiter, waited_ns); }) ||
        (page.is_running(number) &&
         await([](std::uint64_t waited_ns) { return waited_ns < SharedPage::kGraceNs; }));
    if (completed) copy(handoff.outputs);
    return completed;
  }

  const RankMemory& memory_;
};

}  // namespace

std::unique_ptr<Launcher> make_host_launcher(const RankMemory& memory) {
  return std::make_unique<HostLauncher>(memory);
}

}  // namespace commd::client
