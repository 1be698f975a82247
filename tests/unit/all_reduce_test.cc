#include <cmath>
#include <limits>

#include "kernels/base/text.h"
#include "tests/unit/rig.h"

namespace commd::testing {
namespace {

COMMD_ON_EACH_BACKEND(AllReduce);

constexpr std::array kDTypes{DType::kBFloat16, DType::kFloat16, DType::kFloat32};
constexpr std::array kAlgorithms{Algorithm::kOneShot, Algorithm::kTwoShot};

void expect_right(Rig& rig, const CallSpec& spec, std::vector<Numbers> inputs = {}) {
  const Call call(rig, spec, std::move(inputs));
  call.enqueue_on_all(rig);
  rig.run();
  ASSERT_EQ(rig.fault(), "");
  EXPECT_TRUE(call.is_right()) << rig.world_size() << " ranks, " << spec.tokens << " x "
                               << spec.hidden << " " << name_of(spec.dtype) << ", "
                               << name_of(spec.algorithm) << ", norm " << spec.norm;
}

void expect_right_every_way(Rig& rig, CallSpec spec) {
  for (const Algorithm algorithm : kAlgorithms) {
    for (const bool norm : {false, true}) {
      spec.algorithm = algorithm;
      spec.norm = norm;
      ++spec.seed;
      expect_right(rig, spec);
    }
  }
}

void expect_all_right(Rig& rig, const std::vector<Call>& calls) {
  rig.run();
  ASSERT_EQ(rig.fault(), "");
  for (std::size_t i = 0; i < calls.size(); ++i) ASSERT_TRUE(calls[i].is_right()) << "call " << i;
}

TEST_P(AllReduce, WorksForEveryRankCount) {
  for (int world_size = 1; world_size <= kMaxRanks; ++world_size) {
    Rig rig(GetParam(), world_size);
    expect_right_every_way(rig, {.tokens = 5, .hidden = 2880});
  }
}

TEST_P(AllReduce, WorksForAnyHiddenSizeAndDtype) {
  for (const int world_size : {2, 3}) {
    Rig rig(GetParam(), world_size);
    for (const DType dtype : kDTypes) {
      for (const int hidden : {1, 7, 64, 1001, 2880, 4096, 7168, 8200, 32767, 32768}) {
        expect_right_every_way(rig, {.tokens = 3, .hidden = hidden, .dtype = dtype});
      }
    }
  }
}

TEST_P(AllReduce, LanesOfOneWarpMayWaitForEachOthersSumsWhileARankIsLate) {
  Rig rig(GetParam(), 3);
  for (int late = 0; late < 3; ++late) {
    for (const bool norm : {false, true}) {
      rig.pause(late, 20);
      CallSpec spec{.tokens = 3, .hidden = 64, .dtype = DType::kFloat32};
      spec.algorithm = Algorithm::kTwoShot;
      spec.norm = norm;
      expect_right(rig, spec);
    }
  }
}

TEST_P(AllReduce, TheWidestRowFitsTheSmallestSlotAtSixteenRanks) {
  Rig rig(GetParam(), kMaxRanks);
  expect_right_every_way(rig, {.tokens = 2, .hidden = kMaxHidden, .dtype = DType::kFloat32});
}

TEST_P(AllReduce, InputsLargerThanTheSlotGoRoundARingInIt) {
  for (const int world_size : {2, 6}) {
    Rig rig(GetParam(), world_size);
    expect_right_every_way(rig, {.tokens = 151, .hidden = 7168});
    expect_right_every_way(rig, {.tokens = 8192, .hidden = 64});
    expect_right(rig, {.tokens = 70, .hidden = 16385, .misalign_odd_ranks = true});
  }
}

TEST_P(AllReduce, QueuedCallsGoRoundTheRingAnyNumberOfTimes) {
  Rig rig(GetParam(), 3);
  std::vector<Call> calls;
  for (std::uint32_t i = 0; i < 48; ++i) {
    rig.pause(static_cast<int>(i) % 3, 1);
    const CallSpec spec{.tokens = 1 + 2 * i,
                        .hidden = 1032,
                        .algorithm = kAlgorithms.at(i / 3 % 2),
                        .misalign_odd_ranks = i % 5 == 0,
                        .sm_budget = 2,
                        .seed = i};
    calls.emplace_back(rig, spec).enqueue_on_all(rig);
  }
  expect_all_right(rig, calls);
}

TEST_P(AllReduce, ZeroTokensIsAnOrdinaryCall) {
  Rig rig(GetParam(), 3);
  expect_right_every_way(rig, {.tokens = 0, .hidden = 7168});
  expect_right_every_way(rig, {.tokens = 1, .hidden = 7168});
}

void expect_every_form_right(Rig& rig) {
  for (const DType dtype : kDTypes) {
    for (const CallSpec& form :
         {CallSpec{.residual = false}, CallSpec{.wide_weight = true}, CallSpec{.in_place = true},
          CallSpec{.programmatic_launch = true},
          CallSpec{.wide_weight = true, .misalign_odd_ranks = true}, CallSpec{.may_cluster = false},
          CallSpec{.sm_budget = 1},
          CallSpec{.in_place = true, .misalign_odd_ranks = true, .sm_budget = 1},
          CallSpec{.sm_budget = kMaxSmBudget}}) {
      for (const auto& [tokens, hidden] : {std::pair{2, 9000}, {3, 7168}, {2, 4096}, {70, 520}}) {
        CallSpec spec = form;
        spec.dtype = dtype;
        spec.tokens = tokens;
        spec.hidden = hidden;
        expect_right_every_way(rig, spec);
      }
    }
  }
}

TEST_P(AllReduce, TakesEveryFormOfOperand) {
  // Two ranks have kernels of their own.
  for (const int world_size : {2, 4}) {
    Rig rig(GetParam(), world_size);
    expect_every_form_right(rig);
  }
}

TEST_P(AllReduce, SumsEveryPairOfSpecialValuesExactly) {
  constexpr double kInf = std::numeric_limits<double>::infinity();
  const Numbers specials{0.0,          -0.0,       1,        -1,       kInf,     -kInf,
                         std::nan(""), 0x1p-24,    -0x1p-24, 0x1p-133, 0x1p-149, -0x1p-149,
                         65504,        0x1.FEp127, 0x1p-8,   0x1p-11};
  Rig rig(GetParam(), 3);
  for (const DType dtype : kDTypes) {
    std::vector<Numbers> inputs(3);
    for (const double a : decode(dtype, encode(dtype, specials))) {
      for (const double b : decode(dtype, encode(dtype, specials))) {
        inputs[0].push_back(a);
        inputs[1].push_back(b);
        inputs[2].push_back(b);
      }
    }
    for (const Algorithm algorithm : kAlgorithms) {
      CallSpec spec{.tokens = 16, .hidden = 16, .dtype = dtype, .algorithm = algorithm};
      spec.residual = spec.norm = false;
      expect_right(rig, spec, inputs);
      spec.norm = true;
      expect_right(rig, spec, inputs);
    }
  }
}

TEST_P(AllReduce, EverySixteenBitPatternCompletes) {
  Bytes patterns;
  for (int bits = 0; bits <= 0xFFFF; ++bits) {
    // Twice, so that every pattern also fills a whole 32-bit word.
    for (const int shift : {0, 8, 0, 8}) patterns.push_back(static_cast<std::byte>(bits >> shift));
  }
  Rig rig(GetParam(), 2);
  for (const DType dtype : kDTypes) {
    const Numbers numbers = decode(dtype, patterns);
    for (const Algorithm algorithm : kAlgorithms) {
      const Call call(rig, {std::ssize(numbers) / 1024, 1024, dtype, algorithm, false},
                      {numbers, numbers});
      for (const int rank : {0, 1}) {
        // Encoding makes every NaN the same, so put the original bits back.
        copy(GetParam(), const_cast<std::byte*>(call.op(rank).input), patterns.data(),
             patterns.size());
      }
      call.enqueue_on_all(rig);
      rig.run();
      EXPECT_TRUE(call.is_right()) << rig.fault();
    }
  }
}

TEST_P(AllReduce, ARowsBitsDoNotDependOnBatchAlgorithmOrGrid) {
  constexpr std::int64_t kHidden = 7168;
  Rig rig(GetParam(), 4);
  for (const DType dtype : kDTypes) {
    const CallSpec base{.tokens = 40, .hidden = kHidden, .dtype = dtype};
    const Call whole(rig, base);
    whole.enqueue_on_all(rig);
    rig.run();
    const Numbers expected = whole.output(0);
    for (const Algorithm algorithm : kAlgorithms) {
      for (const auto& [tokens, sm_budget] : {std::pair{1, 0}, {7, 0}, {7, 2}, {40, 0}}) {
        const Call call(rig, base);
        for (int rank = 0; rank < rig.world_size(); ++rank) {
          AllReduceOp op = call.op(rank).rows(0, tokens);
          op.algorithm = algorithm;
          op.sm_budget = sm_budget;
          rig.enqueue(rank, op);
        }
        rig.run();
        Numbers actual = call.output(1);
        actual.resize(tokens * kHidden);
        EXPECT_TRUE(identical(actual, {expected.begin(), expected.begin() + tokens * kHidden}));
      }
    }
  }
}

TEST_P(AllReduce, AThousandQueuedCallsEachSeeTheirOwnData) {
  Rig rig(GetParam(), 3);
  std::vector<Call> calls;
  for (std::uint32_t i = 0; i < 1000; ++i) {
    const CallSpec spec{.tokens = 1 + i % 3,
                        .hidden = i % 7 == 0 ? 4096 : 264,
                        .algorithm = kAlgorithms.at(i / 3 % 2),
                        .programmatic_launch = i % 5 < 3,
                        .seed = i};
    calls.emplace_back(rig, spec).enqueue_on_all(rig);
  }
  expect_all_right(rig, calls);
}

TEST_P(AllReduce, LargeAndSmallCallsAlternateWithOneRankDelayed) {
  Rig rig(GetParam(), 4);
  std::vector<Call> calls;
  for (std::uint32_t i = 0; i < 18; ++i) {
    rig.pause(static_cast<int>(i) % 4, 5);
    calls.emplace_back(rig, CallSpec{.tokens = i % 3 == 0 ? 200 : 1, .hidden = 4096, .seed = i})
        .enqueue_on_all(rig);
  }
  expect_all_right(rig, calls);
}

TEST_P(AllReduce, RoundCountersWrap) {
  for (const int bits : {16, 32, 44}) {
    Rig rig(GetParam(), 3);
    rig.set_gate_states(((std::uint64_t{1} << bits) - 5) * GateState::kOperation);
    std::vector<Call> calls;
    for (std::uint32_t i = 0; i < 10; ++i) {
      rig.pause(1, 2);
      calls.emplace_back(rig, CallSpec{.tokens = 1 + i, .seed = i}).enqueue_on_all(rig);
    }
    expect_all_right(rig, calls);
  }
}

}  // namespace
}  // namespace commd::testing
