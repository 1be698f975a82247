#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <new>

#include "daemon/executor/persistent/persistent_kernel.h"
#include "tests/unit/rig.h"

namespace commd::testing {
namespace {

using daemon::PersistentKernel;
using daemon::PersistentWords;
using daemon::PostTemplate;

class Terms : public ::testing::Test {
 protected:
  static constexpr int kInput = Mailbox::kHeaderWords;
  static constexpr int kResidual = kInput + 1;
  static constexpr int kWeight = kInput + 2;

  alignas(16) std::array<std::byte, 1024 + 4096> memory{};
  OperandRegions regions{std::span(memory).first(1024), std::span(memory).subspan(1024)};
  AllReduceOp op{.kind = OpKind::kAllReduceRmsNorm,
                 .tokens = 2,
                 .hidden = 64,
                 .input = &memory[1024],
                 .output = &memory[2048],
                 .residual_out = &memory[3072],
                 .norm = {true, DType::kBFloat16, 0.25F, memory.data()}};
  PostTemplate terms = daemon::template_for(Post::encode(op, 2, regions, false), op, regions);

  [[nodiscard]] bool allow(const AllReduceOp& next) const {
    Mailbox mailbox{};
    mailbox.write(0, Post::encode(next, next.tokens, regions, false));
    const auto* words = reinterpret_cast<const std::uint64_t*>(&mailbox);
    bool allowed = true;
    for (int index = 0; index < Gate::kPostedWords; ++index)
      allowed = allowed && terms.judge(index, words[index]) != PostTemplate::kRefused;
    return allowed;
  }

  template <class Change>
  [[nodiscard]] AllReduceOp changed(Change change) const {
    AllReduceOp next = op;
    change(next);
    return next;
  }
};

TEST_F(Terms, AllowOtherOperandsAndNothingElse) {
  EXPECT_TRUE(allow(op));
  EXPECT_TRUE(allow(changed([&](auto& next) { next.input = next.output = &memory[256]; })));
  EXPECT_TRUE(allow(changed([&](auto& next) { next.residual = &memory[4096]; })));
  EXPECT_FALSE(allow(changed([](auto& next) { next.tokens = 1; })));
  EXPECT_FALSE(allow(changed([](auto& next) { next.hidden = 32; })));
  EXPECT_FALSE(allow(changed([](auto& next) { next.dtype = DType::kFloat16; })));
  EXPECT_FALSE(allow(changed([](auto& next) { next.kind = OpKind::kAllReduce; })));
  EXPECT_FALSE(allow(changed([](auto& next) { next.algorithm = Algorithm::kTwoShot; })));
  EXPECT_FALSE(allow(changed([](auto& next) { next.sm_budget = 4; })));
  EXPECT_FALSE(allow(changed([](auto& next) { next.norm.eps = 0.5F; })));
  EXPECT_FALSE(allow(changed([](auto& next) { next.norm.weight_dtype = DType::kFloat32; })));
  EXPECT_FALSE(allow(changed([](auto& next) { next.weight_bias = 1; })));
  EXPECT_FALSE(allow(changed([](auto& next) { next.experts.form = Experts::kFinalized; })));
}

TEST_F(Terms, KeepEveryOperandInsideItsRegion) {
  EXPECT_EQ(terms.judge(kInput, 768), 48);
  EXPECT_EQ(terms.judge(kWeight, 896), 56);
  EXPECT_EQ(terms.judge(kInput, Post::kInArena | 3840), 304);
  EXPECT_EQ(terms.judge(kResidual, Post::kAbsent), PostTemplate::kNoOperand);
  for (const std::uint64_t word : {std::uint64_t{784}, std::uint64_t{8}, Post::kInArena | 3856,
                                   Post::kInArena - 16, Post::kAbsent - 15, Post::kAbsent}) {
    EXPECT_EQ(terms.judge(kInput, word), PostTemplate::kRefused) << word;
  }
  terms.arena_bytes = std::int64_t{1} << 40;
  EXPECT_EQ(terms.judge(kInput, Post::kInArena | std::uint64_t{1} << 36), PostTemplate::kRefused);
}

TEST_F(Terms, AreOnlyForSmallPlainAlignedCalls) {
  const auto can = [](const AllReduceOp& call) {
    return daemon::can_linger(call, {.slot_bytes = 8 * kMiB, .world_size = 2}, {132});
  };
  EXPECT_TRUE(can(op));
  EXPECT_TRUE(can(changed([](auto& next) { next.tokens = 16, next.hidden = 7168; })));
  EXPECT_FALSE(can(changed([](auto& next) { next.tokens = 64; })));
  EXPECT_FALSE(can(changed([](auto& next) { next.tokens = 0; })));
  EXPECT_FALSE(can(changed([](auto& next) { next.input += 2; })));
  EXPECT_FALSE(can(changed([](auto& next) { next.dtype = DType::kFloat32; })));
  EXPECT_FALSE(can(changed([](auto& next) { next.kind = OpKind::kAllReduceSandwich; })));
}

TEST(PersistentKernel, EndsWhenEveryRankHasLeftAndCountsTheFurthest) {
  PersistentKernel lingering;
  PersistentWords words{1, {9, 9}};
  lingering.begin(words, 2);
  EXPECT_EQ(words.recalled, 0);
  words.begun[1] = 5;
  EXPECT_EQ(lingering.try_end(false), std::nullopt);
  words.begun[0] = 4;
  EXPECT_EQ(lingering.try_end(false), 4);
  EXPECT_FALSE(lingering.is_under_way());
  lingering.begin(words, 2);
  EXPECT_EQ(lingering.try_end(true), 0);
  EXPECT_EQ(lingering.operations(), 4);
}

TEST(PersistentKernel, IsTriedLessOftenWhileItIsInVain) {
  PersistentKernel lingering;
  PersistentWords words{};
  const auto skips_after = [&](std::uint32_t begun) {
    lingering.begin(words, 1);
    words.begun[0] = begun;
    lingering.try_end(false);
    int skips = 0;
    while (!lingering.is_worth_trying()) ++skips;
    return skips;
  };
  for (const int expected : {0, 1, 3, 7, 15, 31, 63, 63}) EXPECT_EQ(skips_after(1), expected);
  EXPECT_EQ(skips_after(2), 0);
  EXPECT_EQ(skips_after(1), 0);
}

#ifdef COMMD_CUDA

/// Kernels that linger for as long as it takes, with the test in place of their workers.
class Stage {
 public:
  static constexpr std::uint64_t kFirst = 0xFFFE;  // The tags wrap.
  static constexpr std::uint64_t kForEverNs = 60'000'000'000;

  Stage(int world_size, CallSpec spec, int count) : rig(Place::kCuda, world_size) {
    daemon::load_persistent_kernels();
    std::vector<const std::byte*> operands;
    for (; std::ssize(calls) < count; ++spec.seed) {
      spec.in_place = spec.seed % 3 == 0;
      spec.residual = spec.seed % 2 == 0;
      const Call& call = calls.emplace_back(rig, spec);
      for (int rank = 0; rank < world_size; ++rank) {
        for_each_operand(call.op(rank), [&](const std::byte* data, const Operand& operand) {
          if (data != nullptr) operands.insert(operands.end(), {data, data + operand.bytes()});
        });
      }
    }
    const auto [low, high] = std::ranges::minmax(operands);
    regions_.staging = {const_cast<std::byte*>(low), static_cast<std::size_t>(high - low)};
  }

  void launch(std::uint64_t idle_ns = kForEverNs, std::uint64_t life_ns = kForEverNs) {
    for (int rank = 0; rank < rig.world_size(); ++rank) {
      const AllReduceOp& op = calls.front().op(rank);
      ASSERT_TRUE(daemon::can_linger(op, rig.group(rank), rig.share()));
      PostTemplate terms = daemon::template_for(post_of(0, rank), op, regions_);
      terms.posted = gate(rank).posted;
      terms.operation = kFirst;
      terms.idle_ns = idle_ns;
      terms.life_ns = life_ns;
      terms.page = &words();
      daemon::launch_persistent(op, rig.group(rank), rig.share(),
                                static_cast<gpu::Stream>(rig.stream(rank)),
                                {.shares = &gate(rank).completed}, terms);
    }
  }

  [[nodiscard]] Post post_of(int call, int rank) const {
    const AllReduceOp& op = calls.at(call).op(rank);
    return Post::encode(op, op.tokens, regions_, false);
  }
  void post(int call, int rank, const Post& post) {
    Mailbox mailbox{};
    mailbox.write(kFirst + call, post);
    copy(Place::kCuda, gate(rank).posted, &mailbox, sizeof Gate::posted);
  }
  void post_on_all(int call) {
    for (int rank = 0; rank < rig.world_size(); ++rank) post(call, rank, post_of(call, rank));
  }
  void await(int call) {
    for (int rank = 0; rank < rig.world_size(); ++rank) {
      while (completed(rank) <= call && load_sys(words().begun[rank]) == 0)
        std::this_thread::yield();
    }
  }

  /// Waits for the kernels to leave, and checks that they ran just so many calls.
  void expect_to_end_after(int count) {
    rig.run();
    for (int rank = 0; rank < rig.world_size(); ++rank) {
      EXPECT_EQ(words().begun[rank], count);
      EXPECT_EQ(completed(rank), count);
    }
    for (int call = 0; call < count; ++call) EXPECT_TRUE(calls.at(call).is_right()) << call;
    // The slots and gates are as a launch needs them.
    calls.at(count).enqueue_on_all(rig);
    rig.run();
    EXPECT_TRUE(calls.at(count).is_right());
    EXPECT_EQ(rig.fault(), "");
  }

  [[nodiscard]] PersistentWords& words() const {
    return *reinterpret_cast<PersistentWords*>(words_.get());
  }

  Rig rig;
  std::vector<Call> calls;

 private:
  [[nodiscard]] Gate& gate(int rank) const { return reinterpret_cast<Gate*>(gates_.get())[rank]; }
  [[nodiscard]] int completed(int rank) const {
    GateState shares{};
    copy(Place::kCuda, &shares, &gate(rank).completed, sizeof shares);
    return static_cast<int>(shares.begun());
  }

  std::shared_ptr<std::byte> words_ = allocate(Place::kCuda, sizeof(PersistentWords), true);
  std::shared_ptr<std::byte> gates_ = allocate(Place::kCuda, kMaxRanks * sizeof(Gate));
  OperandRegions regions_;
};

class PersistentKernels : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!is_available(Place::kCuda)) GTEST_SKIP() << "no GPU";
  }
};

TEST_F(PersistentKernels, RunEachPostUntilTheyAreRecalled) {
  constexpr int kCalls = 6;
  const std::vector<std::pair<int, CallSpec>> cases{
      {1, {.tokens = 1, .hidden = 8}},
      {2, {.tokens = 16, .hidden = 4096}},
      {2, {.tokens = 2, .hidden = 1000, .dtype = DType::kFloat16, .wide_weight = true}},
      {3, {.tokens = 1, .hidden = 7168}},
      {3, {.tokens = 2, .hidden = 7168, .may_cluster = false}},
      {4, {.tokens = 2, .hidden = 2048, .dtype = DType::kFloat16, .norm = false}},
      {5, {.tokens = 3, .hidden = 512, .algorithm = Algorithm::kTwoShot}},
      {16, {.tokens = 1, .hidden = 256, .algorithm = Algorithm::kTwoShot, .norm = false}}};
  for (const auto& [world_size, spec] : cases) {
    SCOPED_TRACE(world_size);
    Stage stage(world_size, spec, kCalls + 1);
    // Sooner than a worker would, which must not upset the first call.
    stage.post_on_all(1);
    stage.launch();
    for (int call = 2; call < kCalls; ++call) {
      stage.await(call - 1);
      stage.post_on_all(call);
    }
    stage.await(kCalls - 1);
    store_sys(stage.words().recalled, 1U);
    stage.expect_to_end_after(kCalls);
  }
}

TEST_F(PersistentKernels, AllLeaveIfOneRankIsLate) {
  Stage stage(3, {}, 2);
  for (const int rank : {0, 2}) stage.post(1, rank, stage.post_of(1, rank));
  stage.launch(1'000'000);
  stage.expect_to_end_after(1);
}

TEST_F(PersistentKernels, AllLeaveIfOneRankPostsWhatTheTermsForbid) {
  Stage stage(3, {}, 2);
  Post outside = stage.post_of(1, 1);
  outside.words[3] = Post::kInArena;
  stage.post(1, 0, stage.post_of(1, 0));
  stage.post(1, 1, outside);
  stage.launch();
  stage.expect_to_end_after(1);
}

TEST_F(PersistentKernels, LeaveAtTheEndOfTheirLifeThoughPostsAreWaiting) {
  Stage stage(2, {}, 2);
  stage.post_on_all(1);
  stage.launch(Stage::kForEverNs, 0);
  stage.expect_to_end_after(1);
}

#endif

}  // namespace
}  // namespace commd::testing
