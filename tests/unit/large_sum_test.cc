// Sums that peers read in place, and those that have spare blocks.
#include <gmock/gmock.h>

#include <list>

#include "kernels/all_reduce/plan.h"
#include "tests/unit/rig.h"

namespace commd::testing {
namespace {

using LargeSums = OnEachBackend;
INSTANTIATE_TEST_SUITE_P(, LargeSums, ::testing::Values(Place::kCuda),
                         ::testing::PrintToStringParamName());

constexpr RankSet kEveryRank = ~RankSet{0};

/// How many ranks offered their inputs to the last operation.
int count_offers(const Rig& rig) {
  std::array<std::uint64_t, kMaxRanks> offers{};
  const std::uint64_t last = GateState{rig.read_gate(0).state}.begun();
  copy(rig.place(), offers.data(), rig.group(0).slot(0, last).input_offers, sizeof offers);
  return static_cast<int>(std::ranges::count_if(offers, [&](std::uint64_t offer) {
    return offer >> 32 == last && static_cast<std::uint32_t>(offer) != 0;
  }));
}

bool are_payloads_empty(const Rig& rig) {
  std::vector<std::uint8_t> payload(rig.group(0).payload_bytes());
  for (int slot = 0; slot < 2 * rig.world_size(); ++slot) {
    copy(rig.place(), payload.data(), rig.group(0).slot(slot / 2, slot).payload(), payload.size());
    if (std::ranges::count(payload, Slot::kFillByte) != std::ssize(payload)) return false;
  }
  return true;
}

TEST_P(LargeSums, AreReadInPlaceAndLeaveTheSlotsEmpty) {
  // Ranks, tokens, hidden size and SM budget.
  for (std::uint32_t seed = 0;
       const auto [ranks, tokens, hidden, sm_budget] : {std::array{2, 301, 7168, 0},
                                                        {2, 1030, 2048, 7},
                                                        {3, 733, 2880, 0},
                                                        {4, 130, 16384, 2},
                                                        {6, 515, 4096, 3},
                                                        {8, 293, 7168, 0},
                                                        {11, 2050, 1032, 0}}) {
    Rig rig(GetParam(), ranks, 8 * kMiB);
    if (seed % 4 == 0) rig.expect_late_ranks();
    for (const bool norm : {false, true}) {
      const Call call(rig, {.tokens = tokens,
                            .hidden = hidden,
                            .dtype = ++seed % 3 == 0 ? DType::kFloat16 : DType::kBFloat16,
                            .norm = norm,
                            .in_place = seed % 3 == 1,
                            .programmatic_launch = norm,
                            .sm_budget = sm_budget,
                            .in_arena = kEveryRank,
                            .seed = seed});
      rig.pause(static_cast<int>(seed) % ranks, 5);
      call.enqueue_on_all(rig);
      rig.run();
      ASSERT_EQ(rig.fault(), "");
      EXPECT_TRUE(call.is_right()) << ranks << " ranks, " << tokens << " x " << hidden;
      EXPECT_EQ(count_offers(rig), ranks);
    }
    EXPECT_TRUE(are_payloads_empty(rig));
  }
}

TEST_P(LargeSums, ArePushedIfSomeRankHasAnOrdinaryInputAndMixWithOthers) {
  for (const int ranks : {2, 4}) {
    Rig rig(GetParam(), ranks, 8 * kMiB);
    rig.expect_late_ranks();
    std::list<Call> calls;
    for (std::uint32_t seed = 0; const RankSet in_arena : {kEveryRank, 0U, kEveryRank, 1U}) {
      for (const int tokens : {2, 2, 600}) {
        rig.pause(static_cast<int>(++seed) % ranks, 2);
        calls
            .emplace_back(rig, CallSpec{.tokens = tokens,
                                        .hidden = 4096,
                                        .programmatic_launch = true,
                                        .in_arena = in_arena,
                                        .seed = seed})
            .enqueue_on_all(rig);
      }
    }
    rig.run();
    ASSERT_EQ(rig.fault(), "");
    for (const Call& call : calls) EXPECT_TRUE(call.is_right());
    EXPECT_EQ(count_offers(rig), 1);
  }
}

TEST_P(LargeSums, PoisonALateRankWhosePeersHaveReusedTheirInputs) {
  Rig rig(GetParam(), 3, 8 * kMiB);
  const Call call(rig, {.tokens = 512, .hidden = 4096, .in_arena = kEveryRank});
  rig.set_timeout_ms(50);
  call.enqueue_on(rig, 3);
  rig.run();
  EXPECT_THAT(rig.fault(), ::testing::HasSubstr("rank 2"));
  // The late rank finds every header and offer, and has not yet heard of the failure.
  rig.status().abort = 0;
  for (const int rank : {0, 1})
    fill(GetParam(), const_cast<std::byte*>(call.op(rank).input), 0, call.op(rank).input_bytes());
  call.enqueue_on(rig, 4);
  rig.run();
  for (int rank = 0; rank < 3; ++rank) EXPECT_TRUE(call.is_poisoned(rank));
}

TEST_P(LargeSums, OfTwoBuffersShareTheGpuThoughEachHasBlocksForAllOfIt) {
  constexpr int kRanks = 3;
  std::list<Rig> rigs;
  std::list<Call> calls;
  for (const RankSet in_arena : {0U, kEveryRank}) {
    Rig& rig = rigs.emplace_back(GetParam(), kRanks, 16 * kMiB);
    rig.expect_late_ranks();
    const Call& call =
        calls.emplace_back(rig, CallSpec{.tokens = 400, .hidden = 7168, .in_arena = in_arena});
    const gpu::Plan plan = gpu::make_plan(call.op(0), rig.group(0), rig.share());
    ASSERT_GT(plan.block_rows, plan.fixed_channels);
    for (int i = 0; i < 300; ++i) {
      if (i % 20 == 0) rig.pause(i % kRanks, 1);
      call.enqueue_on_all(rig);
    }
  }
  {
    const std::jthread other([&] { rigs.front().run(); });
    rigs.back().run();
  }
  for (const Rig& rig : rigs) EXPECT_EQ(rig.fault(), "");
  for (const Call& call : calls) EXPECT_TRUE(call.is_right());
}

TEST_P(LargeSums, NameBothCallsIfRanksDisagreeAboutMeeting) {
  Rig rig(GetParam(), 4, 8 * kMiB);
  rig.expect_late_ranks();
  const Call large(rig, {.tokens = 1200, .hidden = 7168, .norm = false});
  const Call small(rig, {.tokens = 1, .hidden = 7168, .norm = false});
  ASSERT_TRUE(gpu::make_plan(large.op(0), rig.group(0), rig.share()).meets_first);
  large.enqueue_on(rig, 7);
  small.enqueue_on(rig, 8);
  rig.run();
  EXPECT_THAT(rig.fault(), ::testing::AllOf(::testing::HasSubstr("1200 x 7168"),
                                            ::testing::HasSubstr("1 x 7168")));
  EXPECT_TRUE(large.is_poisoned(0));
  EXPECT_TRUE(small.is_poisoned(3));
}

}  // namespace
}  // namespace commd::testing
