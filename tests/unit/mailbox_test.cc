#include "proto/ipc/mailbox.h"

#include <gmock/gmock.h>

#include <random>

#include "commd/error.h"
#include "proto/ipc/shared_page.h"

namespace commd {
namespace {

class Posts : public ::testing::Test {
 protected:
  static constexpr std::int64_t kArenaBytes = 4096;

  alignas(16) std::array<std::byte, kArenaBytes> arena{};
  alignas(16) std::array<std::byte, 256> staging{};
  OperandRegions regions{staging, arena};
  AllReduceOp op{.kind = OpKind::kAllReduceRmsNorm,
                 .dtype = DType::kFloat16,
                 .weight_dtype = DType::kFloat32,
                 .algorithm = Algorithm::kTwoShot,
                 .sm_budget = 7,
                 .eps = 0.25F,
                 .tokens = 2,
                 .hidden = 64,
                 .input = arena.data(),
                 .weight = staging.data(),
                 .output = &arena[2048],
                 .residual_out = &arena[kArenaBytes - 256]};
  Post post = Post::encode(op, 1000, regions, true);
};

TEST_F(Posts, ArriveAsTheyWereSent) {
  Mailbox mailbox{};
  mailbox.write(0x10000, post);
  Post copy{};
  ASSERT_TRUE(mailbox.read(0x10000, copy));
  const auto fields = [](const AllReduceOp& o) {
    return std::tuple(o.kind, o.dtype, o.weight_dtype, o.algorithm, o.sm_budget, o.eps, o.tokens,
                      o.hidden, o.input, o.residual, o.weight, o.output, o.residual_out);
  };
  EXPECT_EQ(fields(copy.decode(regions)), fields(op));
  EXPECT_EQ(copy.signature.tokens(), 1000);
  EXPECT_TRUE(copy.wants_wake());
}

TEST_F(Posts, AreNotReadUntilEveryWordIsThere) {
  for (int stale = 0; stale < post.words_used(); ++stale) {
    Mailbox mailbox{};
    mailbox.write(5, post);
    mailbox.words[stale] = Tagged::make(4, post.words[stale]);
    EXPECT_FALSE(mailbox.read(5, post));
  }
}

TEST(SharedPage, AnOperationEitherStartsBeforeAnAbortOrNever) {
  SharedPage page{};
  EXPECT_TRUE(page.try_start(1));
  page.status.report(Reporter::kDaemon, {FaultKind::kDestroyed});
  EXPECT_TRUE(page.is_running(1));
  EXPECT_FALSE(page.try_start(2));
  EXPECT_FALSE(page.is_running(2));
}

TEST_F(Posts, MayNotReachPastTheArena) {
  EXPECT_THAT([&] { return post.decode({staging, regions.arena.first(kArenaBytes - 1)}); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("256 bytes at offset 3840")));
  EXPECT_THAT([&] { return post.decode({regions.staging.first(255), arena}); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("the end of staging at 255")));
}

TEST_F(Posts, StayInsideTheArenaWhateverBitsAreFlipped) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable
  int refused = 0;
  constexpr int kTrials = 20000;
  for (int trial = 0; trial < kTrials; ++trial) {
    Post damaged = post;
    for (int flips = 0; flips < 2; ++flips) {
      const auto word = static_cast<int>(random() % (post.words_used() + 2));
      std::uint64_t& target = word < post.words_used() ? damaged.words[word]
                                                       : (word % 2 == 0 ? damaged.signature.shape
                                                                        : damaged.signature.call);
      target ^= std::uint64_t{1} << (random() % Tagged::kPayloadBits);
    }
    try {
      const AllReduceOp got = damaged.decode(regions);
      for (const std::byte* data :
           {got.input, got.residual, static_cast<const std::byte*>(got.output),
            static_cast<const std::byte*>(got.residual_out)}) {
        const auto within = [&](std::span<std::byte> region) {
          return data >= region.data() &&
                 data + got.tensor_bytes() <= region.data() + region.size();
        };
        ASSERT_TRUE(data == nullptr || within(arena) || within(staging));
      }
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kTrials);
}

}  // namespace
}  // namespace commd
