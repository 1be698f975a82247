#include <map>

#include "daemon/executor/runner.h"
#include "kernels/all_reduce/host.h"
#include "kernels/core/host_wait.h"
#include "kernels/moe/host.h"

namespace commd::daemon {
namespace {

/// A lane is a thread.
class HostRunner final : public Runner {
 public:
  void prepare(StreamSlot stream_slot) override {
    queues_.try_emplace(stream_slot.stream_index, run, polling());
  }
  void submit(const Task& task) override { queues_.at(task.stream_slot.stream_index).push(task); }
  void drain(int /*device*/) noexcept override {}
  void check_health() override {}

  // Brief and yielding, because the workers may need these cores.
  [[nodiscard]] Polling polling() const override { return {std::chrono::microseconds(50), 1}; }
  [[nodiscard]] bool posts_ring_doorbell() const override { return true; }

 private:
  static void run(const Task& task) {
    const auto* moe = std::get_if<MoeWork>(&task.work);
    const bool ok = moe != nullptr
                        ? host::run_moe(moe->op, moe->plan, task.group, task.arenas)
                        : host::run_all_reduce(std::get<AllReduceOp>(task.work), task.group);
    if (!ok) return;
    host::publish_change(task.mailbox->completed, task.completion.number, task.mailbox->sleepers);
  }

  std::map<int, TaskQueue> queues_;
};

}  // namespace

std::unique_ptr<Runner> make_host_runner() { return std::make_unique<HostRunner>(); }

}  // namespace commd::daemon
