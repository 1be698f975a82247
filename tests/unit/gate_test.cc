// How a process takes memory away from under launches that it cannot see coming.
#include <gmock/gmock.h>

#include "kernels/core/fault_report.h"
#include "tests/unit/rig.h"

namespace commd::testing {
namespace {

using ::testing::HasSubstr;

COMMD_ON_EACH_BACKEND(Gates);

void guard(Rig& rig, std::int64_t usable_bytes) {
  for (int rank = 0; rank < rig.world_size(); ++rank) {
    store_sys(rig.status().ranks[rank].usable_bytes, usable_bytes);
    ASSERT_NE(rig.order_gate(rank, {GateOrder::kGuard}), GateOrder::kBusy);
  }
}

bool runs_right(Rig& rig, const CallSpec& spec = {}) {
  const Call call(rig, spec);
  call.enqueue_on_all(rig);
  rig.run();
  return call.is_right();
}

TEST_P(Gates, WithoutItsMemoryNoKernelTouchesTheSlots) {
  const std::vector<std::pair<std::int64_t, std::string>> cases{
      {0, "while it was suspended"},
      {Slot::kPayloadOffset, "3 x 64 bfloat16, which was captured before"}};
  for (const auto& [usable_bytes, words] : cases) {
    Rig rig(GetParam(), 2);
    guard(rig, usable_bytes);
    const auto first_ranks_slots = [&] {
      Bytes bytes(2 * Slot::kStrideBytes);
      copy(GetParam(), bytes.data(), rig.group(0).slots, bytes.size());
      return bytes;
    };
    const Bytes before = first_ranks_slots();
    const Call call(rig, {});
    call.enqueue_on_all(rig);
    rig.run();
    EXPECT_TRUE(call.is_poisoned(0));
    EXPECT_TRUE(call.is_poisoned(1));
    EXPECT_TRUE(first_ranks_slots() == before);
    EXPECT_THAT(rig.fault(), HasSubstr(words));
  }
}

TEST_P(Gates, ACallThatFitsPassesTheGuard) {
  Rig rig(GetParam(), 2);
  guard(rig, kMiB);
  EXPECT_EQ(load_sys(rig.status().ranks[1].asked_at_guard), 0);
  EXPECT_TRUE(runs_right(rig));
  EXPECT_EQ(load_sys(rig.status().ranks[1].asked_at_guard), 1);
}

TEST_P(Gates, AHeldCallWaitsAndThenSucceeds) {
  Rig rig(GetParam(), 2);
  guard(rig, RankStatus::kHeld);
  const Call call(rig, {});
  call.enqueue_on_all(rig);
  std::atomic<bool> released = false;
  const std::jthread releaser([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    released = true;
    for (const int rank : {0, 1}) store_sys(rig.status().ranks[rank].usable_bytes, 2 * kMiB);
  });
  rig.run();
  EXPECT_TRUE(released);
  EXPECT_TRUE(call.is_right());
}

TEST_P(Gates, AHeldCallMeetsItsDeadline) {
  Rig rig(GetParam(), 1);
  rig.set_timeout_ms(30);
  guard(rig, RankStatus::kHeld);
  EXPECT_FALSE(runs_right(rig));
  EXPECT_THAT(rig.fault(), HasSubstr("timed out after 0.03 s"));
}

TEST_P(Gates, AreBusyWhileAKernelIsInsideAndDoNotDisturbIt) {
  Rig rig(GetParam(), 2);
  const Call call(rig, {});
  rig.enqueue(0, call.op(0));
  rig.pause(1, 300);
  rig.enqueue(1, call.op(1));
  run_and_meanwhile(rig,
                    [&] { EXPECT_EQ(rig.order_gate(0, {GateOrder::kGuard}), GateOrder::kBusy); });
  EXPECT_TRUE(call.is_right());
  EXPECT_EQ(GateState{rig.order_gate(0, {GateOrder::kGuard})}.begun(), 1);
}

TEST_P(Gates, RestartOnlyIfNoLaunchCameMeanwhile) {
  Rig rig(GetParam(), 1);
  EXPECT_TRUE(runs_right(rig));
  const GateState stale{rig.order_gate(0, {GateOrder::kGuardAndFail})};
  EXPECT_FALSE(runs_right(rig));
  EXPECT_EQ(rig.order_gate(0, {GateOrder::kRestart, stale}), GateOrder::kBusy);

  const GateState fresh{rig.order_gate(0, {GateOrder::kGuardAndFail})};
  fill(GetParam(), rig.group(0).gate->posted, 2, sizeof Gate::posted);
  EXPECT_NE(rig.order_gate(0, {GateOrder::kRestart, fresh}), GateOrder::kBusy);
  EXPECT_THAT(rig.read_gate(0).posted, ::testing::Each(0));
  rig.order_gate(0, {GateOrder::kUnguard});
  EXPECT_TRUE(runs_right(rig));
  EXPECT_EQ(GateState{rig.order_gate(0, {GateOrder::kGuard})}.begun(), 1);
}

TEST_P(Gates, KeepATrailOfTheLatestOperations) {
  Rig rig(GetParam(), 2);
  for (int tokens = 1; tokens <= 20; ++tokens) EXPECT_TRUE(runs_right(rig, {.tokens = tokens}));
  const OpHistory history = rig.read_gate(1).history;
  EXPECT_EQ(history.input_bytes, 210 * 64 * 2);
  for (int operation = 5; operation <= 20; ++operation) {
    const OpHistory::Entry& entry = history.entries[operation % OpHistory::kLength];
    EXPECT_EQ(entry.operation, operation);
    EXPECT_EQ(describe_call(entry.signature),
              "all_reduce_rmsnorm of " + std::to_string(operation) + " x 64 bfloat16");
    EXPECT_GE(entry.end_ns, entry.begin_ns);
  }
}

}  // namespace
}  // namespace commd::testing
