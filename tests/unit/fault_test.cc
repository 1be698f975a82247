#include <gmock/gmock.h>

#include "tests/unit/rig.h"

#ifdef COMMD_CUDA
#include "kernels/all_reduce/cuda.h"
#endif

namespace commd::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

COMMD_ON_EACH_BACKEND(Faults);

TEST_P(Faults, AMissingRankIsNamedAndOutputsArePoisoned) {
  for (const CallSpec& spec : {CallSpec{.tokens = 1, .hidden = 7168},
                               CallSpec{.tokens = 1, .hidden = 7168, .may_cluster = false},
                               CallSpec{.norm = false}, CallSpec{.tokens = 300, .hidden = 4096}}) {
    Rig rig(GetParam(), 3);
    const Call first(rig, {});
    first.enqueue_on_all(rig);
    rig.run();
    rig.set_timeout_ms(100);
    const Call call(rig, spec);
    for (const int rank : {0, 2}) rig.enqueue(rank, call.op(rank));
    rig.run();
    EXPECT_THAT(rig.fault(),
                HasSubstr("#2 timed out after 0.1 s; rank 1 (pid 101) is still at #1"));
    EXPECT_TRUE(call.is_poisoned(0));
    EXPECT_TRUE(call.is_poisoned(2));
  }
}

TEST_P(Faults, AFailedBufferPoisonsEveryLaterCall) {
  Rig rig(GetParam(), 2);
  rig.set_timeout_ms(20);
  const Call lonely(rig, {});
  rig.enqueue(0, lonely.op(0));
  rig.run();
  rig.set_timeout_ms(600'000);
  rig.enqueue(1, lonely.op(1));
  const Call later(rig, {.seed = 2});
  later.enqueue_on_all(rig);
  rig.run();
  EXPECT_TRUE(later.is_poisoned(0));
  EXPECT_TRUE(later.is_poisoned(1));
  EXPECT_THAT(rig.fault(), HasSubstr("#1 timed out"));
}

TEST_P(Faults, RanksThatDisagreeAllFailAndAreToldWhy) {
  const CallSpec usual{.tokens = 4, .hidden = 64};
  const std::vector<std::pair<CallSpec, std::string>> cases{
      {{.tokens = 5, .hidden = 64}, "5 x 64 bfloat16"},
      {{.tokens = 2, .hidden = 128}, "2 x 128 bfloat16"},
      {{.tokens = 900, .hidden = 4096}, "900 x 4096 bfloat16"},
      {{.tokens = 4, .hidden = 64, .dtype = DType::kFloat16}, "4 x 64 float16"},
      {{.tokens = 4, .hidden = 64, .norm = false}, "all_reduce of 4 x 64"},
      {{.tokens = 4, .hidden = 64, .algorithm = Algorithm::kTwoShot}, "a different algorithm"}};
  for (const auto& [odd, words] : cases) {
    Rig rig(GetParam(), 3);
    const Call most(rig, usual);
    const Call one(rig, odd);
    for (const int rank : {0, 1, 2}) rig.enqueue(rank, (rank == 1 ? one : most).op(rank));
    rig.run();
    EXPECT_THAT(rig.fault(), AllOf(HasSubstr("ranks disagree at #1"), HasSubstr(words),
                                   HasSubstr("all_reduce_rmsnorm of 4 x 64 bfloat16")));
    for (const int rank : {0, 1, 2})
      EXPECT_TRUE((rank == 1 ? one : most).is_poisoned(rank)) << words;
  }
}

TEST_P(Faults, AnEmptyCallIsComparedToo) {
  Rig rig(GetParam(), 2);
  const Call empty(rig, {.tokens = 0});
  const Call full(rig, {});
  rig.enqueue(0, empty.op(0));
  rig.enqueue(1, full.op(1));
  rig.run();
  EXPECT_THAT(rig.fault(), HasSubstr("0 x 64"));
  EXPECT_TRUE(full.is_poisoned(1));
}

TEST_P(Faults, TheAbortWordEndsAWait) {
  Rig rig(GetParam(), 2);
  const Call call(rig, {});
  rig.enqueue(0, call.op(0));
  run_and_meanwhile(rig,
                    [&] { rig.status().report(Reporter::kDaemon, {FaultKind::kRankLost, 2}); });
  EXPECT_THAT(rig.fault(), HasSubstr("rank 1 (pid 101) went away"));
  EXPECT_TRUE(call.is_poisoned(0));
}

TEST_P(Faults, TheDeadlineCanChangeUnderARunningKernel) {
  Rig rig(GetParam(), 2);
  const Call call(rig, {});
  rig.enqueue(0, call.op(0));
  run_and_meanwhile(rig, [&] { rig.set_timeout_ms(70); });
  EXPECT_THAT(rig.fault(), HasSubstr("timed out after 0.07 s"));
}

TEST_P(Faults, NobodyWaitsForARankThatLeft) {
  Rig rig(GetParam(), 2);
  const Call call(rig, {});
  rig.enqueue(0, call.op(0));
  run_and_meanwhile(rig, [&] { store_sys(rig.status().departed, RankSet{2}); });
  EXPECT_THAT(rig.fault(), HasSubstr("rank 1 (pid 101) closed the buffer"));
}

TEST_P(Faults, NobodyWaitsForARankThatRejectedItsCall) {
  Rig rig(GetParam(), 2);
  const Call call(rig, {});
  rig.enqueue(0, call.op(0));
  rig.reject(1);
  rig.run();
  EXPECT_THAT(rig.fault(), HasSubstr("the call of rank 1 (pid 101) was refused"));
  EXPECT_TRUE(call.is_poisoned(0));
}

TEST_P(Faults, ARankThatSkipsARejectedCallIsNotPairedWithTheWrongOne) {
  Rig rig(GetParam(), 2);
  const Call call(rig, {});
  rig.reject(1);
  rig.pause(0, 20);
  call.enqueue_on_all(rig);
  rig.run();
  EXPECT_THAT(rig.fault(), HasSubstr("rank 1 (pid 101) had an earlier call refused"));
  EXPECT_TRUE(call.is_poisoned(0));
  EXPECT_TRUE(call.is_poisoned(1));
}

TEST_P(Faults, CallsThatEveryRankRejectsDoNoHarm) {
  Rig rig(GetParam(), 2);
  const Call call(rig, {});
  for (int i = 0; i < 300; ++i) {
    for (const int rank : {0, 1}) rig.reject(rank);
    if (i % 100 == 99) rig.pause(1, 20);
    call.enqueue_on_all(rig);
  }
  rig.run();
  EXPECT_EQ(rig.fault(), "");
  EXPECT_TRUE(call.is_right());
}

#ifdef COMMD_CUDA
TEST(CudaFaults, OverlappingLaunchesOfOneRankAreRefused) {
  if (!is_available(Place::kCuda)) GTEST_SKIP() << "no GPU";
  Rig rig(Place::kCuda, 2);
  const Call first(rig, {});
  const Call second(rig, {.seed = 2});
  rig.enqueue(0, first.op(0));
  run_and_meanwhile(rig, [&] {
    gpu::launch_all_reduce(second.op(0), rig.group(0), rig.share(),
                           static_cast<gpu::Stream>(rig.stream(1)));
    synchronize(Place::kCuda, rig.stream(1));
  });
  EXPECT_THAT(rig.fault(), HasSubstr("overlapped another operation of rank 0"));
  EXPECT_TRUE(first.is_poisoned(0));
  EXPECT_TRUE(second.is_poisoned(0));
}
#endif

}  // namespace
}  // namespace commd::testing
