#include <map>

#include "daemon/runner.h"
#include "kernels/all_reduce/host.h"
#include "kernels/core/host_wait.h"

namespace commd::daemon {
namespace {

/// A lane is a thread.
class HostRunner final : public Runner {
 public:
  void prepare(Seat seat) override { lanes_.try_emplace(seat.lane, run, polling()); }
  void submit(const Task& task) override { lanes_.at(task.seat.lane).push(task); }
  void drain(int /*device*/) noexcept override {}
  void check_health() override {}

  // Brief and yielding, because the workers may need these cores.
  [[nodiscard]] Polling polling() const override { return {std::chrono::microseconds(50), 1}; }
  [[nodiscard]] bool posts_ring_doorbell() const override { return true; }

 private:
  static void run(const Task& task) {
    if (!host::run_all_reduce(task.op, task.group)) return;
    host::publish_change(task.mailbox->completed, task.completion.number, task.mailbox->sleepers);
  }

  std::map<int, TaskQueue> lanes_;
};

}  // namespace

std::unique_ptr<Runner> make_host_runner() { return std::make_unique<HostRunner>(); }

}  // namespace commd::daemon
