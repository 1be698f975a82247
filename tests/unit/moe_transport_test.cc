// The transports of the MoE kernels, on the GPU and on a CPU that reorders their stores. The bits
// must be those of the host backend, which tests/python holds to an independent reference.
#include <gmock/gmock.h>

#include <list>
#include <memory>

#include "tests/unit/moe_step.h"

namespace commd::testing {
namespace {

using ::testing::HasSubstr;

constexpr int kRanks = 3;
constexpr RankSet kAllRanks = first_ranks(kRanks);
constexpr RankSet kSurvivors = kAllRanks & ~only(1);
constexpr std::array kLayouts{Layout::kFlat, Layout::kBatched, Layout::kGrouped,
                              Layout::kRankMajor};

/// Sizes that take each transport, if the rows are in the arena.
StepSpec step_for(Transport transport) {
  if (transport == Transport::kInbox)
    return {.tokens = {3, 0, 5}, .hidden = 1160, .in_arena = kAllRanks};
  if (transport == Transport::kDirect)
    return {.tokens = {70, 3, 33}, .hidden = 1160, .in_arena = kAllRanks};
  return {.tokens = {2, 700, 90}, .hidden = 24, .in_arena = kAllRanks};
}

class MoeTransports : public OnEachBackend {
 protected:
  void SetUp() override {
    OnEachBackend::SetUp();
    if (!IsSkipped()) start(kRanks);
  }

  void start(int world_size) {
    for (auto [each, place] : {std::pair(&rig, GetParam()), std::pair(&host, Place::kHost)}) {
      *each = std::make_unique<Rig>(place, world_size, 14 * kMiB);
      (*each)->add_arenas(16 * kMiB);
      (*each)->set_timeout_ms(30'000);
    }
  }

  /// Ranks go through the steps with no barrier between them, and each is late to some.
  void expect_the_hosts_bits(const std::vector<StepSpec>& specs, RankSet members = ~RankSet{0}) {
    std::list<MoeStep> steps;
    std::list<MoeStep> expected;
    for (StepSpec spec : specs) {
      spec.seed = ++steps_so_far_;
      rig->pause(static_cast<int>(spec.seed % rig->world_size()), 5);
      steps.emplace_back(*rig, spec).enqueue_on(members);
      expected.emplace_back(*host, spec).enqueue_on(members);
    }
    rig->run();
    host->run();
    ASSERT_EQ(rig->fault() + host->fault(), "");
    auto wanted = expected.begin();
    for (int number = 0; const MoeStep& step : steps) {
      for (int rank = 0; rank < rig->world_size(); ++rank)
        EXPECT_TRUE(!includes(members, rank) ? ::testing::AssertionSuccess()
                                             : step.matches(*wanted, rank))
            << "step " << number;
      ++wanted, ++number;
    }
  }

  /// Of the last dispatch and its combine, from the traces that they left at rank 0.
  std::pair<Transport, Transport> last_transports() {
    const auto of = [&](std::uint64_t operation) {
      const auto& slot = reinterpret_cast<const MoeSlot&>(rig->group(0).slot(0, operation));
      std::uint64_t staged = 0;
      std::uint64_t finished = 0;
      copy(GetParam(), &staged, &slot.signals[0][0].staged, sizeof staged);
      copy(GetParam(), &finished, &slot.push.finished[0][0], sizeof finished);
      if (staged >> Progress::kBits == operation) return Transport::kPull;
      return PushSlot::is_outcome_of(finished, operation) ? Transport::kDirect : Transport::kInbox;
    };
    const std::uint64_t last = GateState{rig->read_gate(0).state}.begun();
    return {of(last - 1), of(last)};
  }

  void expect_transport(const std::vector<StepSpec>& specs, Transport transport) {
    expect_the_hosts_bits(specs);
    EXPECT_EQ(last_transports(), std::pair(transport, transport));
  }

  /// Tells one rank's GPU that rank 1 is masked, as its control thread would.
  void show_mask(int rank) {
    const std::uint64_t masked = only(1);
    const std::uint32_t shut_out = 1;
    copy(GetParam(), &rig->group(rank).slot(1, 0).shut_out, &shut_out, sizeof shut_out);
    copy(GetParam(), &rig->group(rank).gate->masked_ranks, &masked, sizeof masked);
  }

  /// Runs what is queued, and masks rank 1 at some moment. Only one survivor's GPU is told.
  void run_and_mask(std::mt19937& random) {
    const auto pause =
        std::chrono::microseconds(random() % (GetParam() == Place::kSimt ? 200'000 : 1200));
    const std::jthread masker([this, pause, told = random() % 2 * 2] {
      std::this_thread::sleep_for(pause);
      rig->status().mask(only(1), kRanks);
      show_mask(static_cast<int>(told));
    });
    rig->run();
  }

  /// With --gtest_shuffle, each repeat has other numbers.
  static std::mt19937 make_random() {
    return std::mt19937(::testing::UnitTest::GetInstance()->random_seed() *
                        GTEST_FLAG_GET(shuffle));
  }

  std::unique_ptr<Rig> rig;
  std::unique_ptr<Rig> host;

 private:
  std::uint32_t steps_so_far_ = 0;
};

INSTANTIATE_TEST_SUITE_P(, MoeTransports, ::testing::Values(Place::kSimt, Place::kCuda),
                         ::testing::PrintToStringParamName());

TEST_P(MoeTransports, GiveTheSameBitsInEveryLayoutAndWeighting) {
  for (const Transport transport : {Transport::kInbox, Transport::kDirect, Transport::kPull}) {
    std::vector<StepSpec> specs;
    for (int i = 0; i < 12; i += transport == Transport::kPull ? 3 : 1) {
      StepSpec& spec = specs.emplace_back(step_for(transport));
      spec.layout = kLayouts.at(i % 4);
      spec.weighting = static_cast<Weighting>((i + i / 3) % 4 % 3);
      spec.alignment = 1 + i / 4 * 3;
      spec.extra_bytes = std::array{0, 4, 2051}.at(i % 3);
      spec.column_major_scales = i % 5 == 1;
      spec.combined = static_cast<DType>(i % 3);
      spec.has_bias = i % 5 == 2;
      if (transport == Transport::kPull) spec.extra_bytes %= 8;
    }
    expect_transport(specs, transport);
  }
}

TEST_P(MoeTransports, GiveTheSameBitsInEveryWireFormat) {
  for (const Transport transport : {Transport::kInbox, Transport::kDirect}) {
    std::vector<StepSpec> specs;
    for (int format = static_cast<int>(Quantisation::kInt8ByExpert); format > 0; --format) {
      StepSpec& spec = specs.emplace_back(step_for(transport));
      spec.quantisation = static_cast<Quantisation>(format);
      spec.layout =
          kLayouts.at(quant::is_by_expert(spec.quantisation) ? 1 + format % 2 : format % 4);
      spec.column_major_scales = format < 5 && format != 2;
      if (format % 2 == 0) spec.hidden = 1157;
    }
    expect_transport(specs, transport);
  }
}

TEST_P(MoeTransports, LeaveNothingBehindWhenARankGuessedWrongly) {
  std::vector<StepSpec> specs;
  for (const RankSet hooked : {0U, 1U, 6U, 7U}) {
    for (const Transport transport : {Transport::kDirect, Transport::kPull, Transport::kInbox}) {
      StepSpec& spec = specs.emplace_back(step_for(transport));
      spec.hooked = hooked;
      spec.weighting = static_cast<Weighting>(specs.size() % 4 % 3);
    }
  }
  expect_transport(specs, Transport::kInbox);
}

TEST_P(MoeTransports, CountAndDispatchInOneOperationWhateverThePeersDo) {
  std::vector<StepSpec> specs;
  for (const RankSet counted : {1U, 6U, 7U}) {
    // A rank that counts takes more steps than one that does not.
    if (Rig::is_in_lockstep() && counted != 7U) continue;
    for (const Transport transport : {Transport::kInbox, Transport::kPull}) {
      StepSpec& spec = specs.emplace_back(step_for(transport));
      spec.counted = counted;
      spec.hooked = specs.size() % 3 == 0 ? kAllRanks : 0;
      spec.layout = specs.size() % 4 < 2 ? Layout::kFlat : Layout::kGrouped;
      spec.alignment = 3;
      spec.weighting = static_cast<Weighting>(specs.size() % 3);
    }
  }
  expect_the_hosts_bits(specs);
  EXPECT_EQ(GateState{rig->read_gate(0).state}.begun(), 2 * specs.size());
}

TEST_P(MoeTransports, UseTheInboxesIfOneRankHasOrdinaryTensors) {
  StepSpec spec = step_for(Transport::kDirect);
  spec.in_arena = 3;
  expect_transport({spec}, Transport::kInbox);
}

TEST_P(MoeTransports, TakeAnyNumberOfRanksExpertsAndChoices) {
  for (const auto& [ranks, experts, top_k] :
       {std::array{1, 5, 1}, {2, 2048, 32}, {9, 4, 5}, {5, 100, 11}}) {
    start(ranks);
    std::vector<StepSpec> specs;
    for (const int most : {2, 130 / ranks + 20}) {
      std::vector<int> tokens(ranks, 1);
      tokens.back() = std::min(most, kMaxPushChoices / top_k);
      specs.push_back({.tokens = tokens,
                       .hidden = 3000,
                       .experts = experts,
                       .top_k = top_k,
                       .layout = top_k > 5 ? Layout::kFlat : Layout::kGrouped,
                       .weighting = Weighting::kDispatched,
                       .in_arena = first_ranks(ranks)});
    }
    expect_the_hosts_bits(specs);
  }
}

TEST_P(MoeTransports, LetASendEndBeforeAnyPeerHasBegun) {
  for (const Transport transport : {Transport::kInbox, Transport::kDirect, Transport::kPull}) {
    const MoeStep step(*rig, step_for(transport));
    for (int rank = 0; rank < kRanks; ++rank) {
      rig->enqueue(rank, step.dispatch(rank), Half::kSend);
      rig->run();
    }
    for (int rank = 0; rank < kRanks; ++rank)
      rig->enqueue(rank, step.dispatch(rank), Half::kReceive);
    rig->run();
    EXPECT_EQ(rig->fault(), "");
  }
}

TEST_P(MoeTransports, KeepALateRankOutOfOutputsThatWereGivenUp) {
  MoeStep step(*rig, step_for(Transport::kDirect));
  rig->status().ranks[0].timeout_ns = 50'000'000;
  for (const RankSet ranks : {3U, 4U}) {
    for (int rank = 0; rank < kRanks; ++rank) {
      if (includes(ranks, rank)) step.enqueue_dispatch(rank);
    }
    rig->run();
  }
  EXPECT_THAT(rig->fault(), HasSubstr("timed out"));
  for (int rank = 0; rank < kRanks; ++rank) {
    EXPECT_TRUE(step.is_dispatch_poisoned(rank));
    EXPECT_TRUE(step.are_rows_untouched(rank));
  }
}

TEST_P(MoeTransports, OfferNoOutputsWhileNoKernelCanTakeThemBack) {
  StepSpec spec = step_for(Transport::kDirect);
  spec.hooked = only(0);
  expect_the_hosts_bits({spec});
  EXPECT_EQ(last_transports(), std::pair(Transport::kInbox, Transport::kDirect));
}

TEST_P(MoeTransports, PoisonOutputsThatAreTooSmallOnceThePeersHaveStored) {
  for (int trial = 0; trial < 4; ++trial) {
    start(kRanks);
    StepSpec spec = step_for(Transport::kDirect);
    spec.rows_of_first = 60;
    MoeStep step(*rig, spec);
    for (int rank = 0; rank < kRanks; ++rank) step.enqueue_dispatch(rank);
    rig->run();
    EXPECT_THAT(rig->fault(), HasSubstr("rows"));
    EXPECT_TRUE(step.is_dispatch_poisoned(0));
    EXPECT_TRUE(step.are_rows_untouched(0));
  }
}

TEST_P(MoeTransports, FailACombineWhoseHandleWasOverwritten) {
  MoeStep step(*rig, step_for(Transport::kInbox));
  const MoeOp& op = step.dispatch(2);
  for (int rank = 0; rank < kRanks; ++rank) step.enqueue_dispatch(rank);
  rig->then(2, [&] {
    fill(GetParam(), op.as<std::int32_t>(MoeOp::kHandle) + op.handle_layout().own_ids, 0xFF,
         op.bytes(MoeOp::kIds));
  });
  for (int rank = 0; rank < kRanks; ++rank) step.enqueue_combine(rank);
  rig->run();
  EXPECT_THAT(rig->fault(), HasSubstr("handle"));
  EXPECT_TRUE(all_nan(step.sums(2)));
}

TEST_P(MoeTransports, SpoilAPullWhosePeerHadAnOlderMaskAndMeantToPush) {
  for (const RankSet hooked : {0U, kAllRanks}) {
    start(kRanks);
    for (Rig* each : {&*rig, &*host}) {
      each->make_elastic();
      each->status().mask(only(1), kRanks);
    }
    show_mask(0);
    MoeStep step(*rig, {.tokens = {700, 2, 2}, .hidden = 24, .hooked = hooked});
    step.enqueue_on(kSurvivors);
    rig->run();
    ASSERT_EQ(rig->fault(), "");
    EXPECT_TRUE(step.is_dispatch_poisoned(0) && step.is_dispatch_poisoned(2));
    expect_the_hosts_bits({step_for(Transport::kInbox)}, kSurvivors);
  }
}

TEST_P(MoeTransports, GoOnPushingWhereverARankIsMasked) {
  std::mt19937 random = make_random();
  const auto make_spec = [&](bool may_pull) {
    StepSpec spec{.tokens = {9, 40, 12}, .hidden = 24, .layout = kLayouts.at(random() % 4)};
    if (may_pull && random() % 3 == 0) spec.tokens.at(random() % kRanks) = 700;
    spec.weighting = static_cast<Weighting>(random() % 3);
    spec.hooked = random() % 2 == 0 ? 0 : random() & kAllRanks;
    spec.in_arena = random() % 2 == 0 ? 0 : kAllRanks;
    return spec;
  };
  for (int trial = 0; trial < 8; ++trial) {
    start(kRanks);
    rig->make_elastic();
    host->make_elastic();
    // The masked rank lives on, and may store late.
    std::list<MoeStep> spoiled;
    for (int i = 0; i < 3; ++i) spoiled.emplace_back(*rig, make_spec(true)).enqueue_on(kAllRanks);
    run_and_mask(random);
    host->status().mask(only(1), kRanks);
    // Whatever happened so far, this one learns of the mask.
    spoiled.emplace_back(*rig, make_spec(true)).enqueue_on(kSurvivors);
    rig->run();
    expect_the_hosts_bits({make_spec(false), make_spec(false)}, kSurvivors);
    EXPECT_EQ(last_transports().first, Transport::kInbox);
  }
}

TEST_P(MoeTransports, GiveTheRemainingExpertsSumsWhereverARankIsMasked) {
  std::mt19937 random = make_random();
  for (int trial = 0; trial < 8; ++trial) {
    start(kRanks);
    rig->make_elastic();
    host->make_elastic();
    StepSpec spec{.tokens = {9, trial % 4 == 3 ? 700 : 40, 12},
                  .hidden = 24,
                  .layout = Layout::kBatched,
                  .weighting = Weighting::kGiven,
                  .shrinks = true,
                  .hooked = trial % 2 == 0 ? 0 : static_cast<RankSet>(random()) & kAllRanks};
    MoeStep with_all(*host, spec);
    with_all.enqueue_on(kAllRanks);
    host->run();
    host->status().mask(only(1), kRanks);
    MoeStep without(*host, spec);
    without.enqueue_on(kSurvivors);
    host->run();

    std::list<MoeStep> steps;
    for (int i = 0; i < 2; ++i) steps.emplace_back(*rig, spec).enqueue_on(kAllRanks);
    run_and_mask(random);
    steps.emplace_back(*rig, spec).enqueue_on(kSurvivors);
    rig->run();
    ASSERT_EQ(rig->fault(), "");
    for (const MoeStep& step : steps) {
      const bool is_whole = &step != &steps.back() && identical(step.sums(0), with_all.sums(0));
      for (const int rank : {0, 2})
        EXPECT_TRUE(identical(step.sums(rank), (is_whole ? with_all : without).sums(rank)));
    }
  }
}

/// As if a second rank had dropped out of the retry, having served only rank 0.
TEST_P(MoeTransports, SpoilAShrinkingCombineIfOnlyAPeersDispatchWasSpoiled) {
  for (const int tokens : {4, 700}) {
    start(kRanks);
    for (Rig* each : {&*rig, &*host}) {
      each->make_elastic();
      each->status().mask(only(1), kRanks);
    }
    show_mask(0), show_mask(2);
    const StepSpec spec{.tokens = {tokens, 2, 3},
                        .hidden = 24,
                        .layout = Layout::kBatched,
                        .weighting = Weighting::kGiven,
                        .shrinks = true};
    for (Rig* each : {&*rig, &*host}) {
      MoeStep step(*each, spec);
      for (const int rank : {0, 2}) step.enqueue_dispatch(rank);
      each->then(2, [&] {
        const HandleHead spoiled{.members = HandleHead::kSpoiled};
        copy(each->place(), step.dispatch(2).at[MoeOp::kHandle], &spoiled, sizeof spoiled);
      });
      for (const int rank : {0, 2}) step.enqueue_combine(rank);
      each->run();
      ASSERT_EQ(each->fault(), "");
      EXPECT_TRUE(all_nan(step.sums(0)) && all_nan(step.sums(2)));
    }
    expect_the_hosts_bits({spec}, kSurvivors);
  }
}

}  // namespace
}  // namespace commd::testing
