#include "proto/ipc/mailbox.h"

#include <gmock/gmock.h>

#include <random>

#include "commd/error.h"
#include "kernels/all_reduce/operands.h"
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
                 .algorithm = Algorithm::kTwoShot,
                 .sm_budget = 7,
                 .tokens = 2,
                 .hidden = 64,
                 .input = arena.data(),
                 .output = &arena[2048],
                 .residual_out = &arena[kArenaBytes - 256],
                 .norm = {true, DType::kFloat32, 0.25F, staging.data()},
                 .weight_bias = -1.5F};
  Post post = Post::encode(op, 1000, regions, true);

  AllReduceOp with_every_stage() {
    AllReduceOp all = op;
    all.kind = OpKind::kAllGatherSandwich;
    all.algorithm = Algorithm::kAuto;
    all.input = nullptr;
    all.residual = &arena[256];
    all.post_norm = {true, DType::kFloat16, 1e-3F, &arena[512]};
    all.scaled = true;
    all.input_scale = -0.3F;
    all.residual_scale = 7;
    all.experts = {Experts::kMapped, DType::kFloat16, 3,           2,          1 << 29, 2.5F,
                   &arena[1024],     &arena[640],     &arena[672], &arena[768]};
    all.quantiser = {NormQuantisation::kNvFp4,
                     ScaleLayout::kTiled8x4,
                     16,
                     5,
                     9,
                     &arena[704],
                     &arena[2560],
                     &arena[3072]};
    std::array<int, kMaxRanks> counts{};
    counts[1] = counts.back() = 1;
    all.split = Split::of(1, counts);
    return all;
  }
};

auto fields_of(const AllReduceOp& o) {
  const auto norm = [](const Norm& n) { return std::tuple(n.applies, n.weight_dtype, n.eps); };
  const Experts& e = o.experts;
  const Quantiser& q = o.quantiser;
  std::vector<const std::byte*> pointers;
  for_each_operand(o, [&](const std::byte* data, const Operand&) { pointers.push_back(data); });
  return std::tuple(std::tuple(o.kind, o.dtype, o.algorithm, o.sm_budget, o.tokens, o.hidden),
                    norm(o.norm), norm(o.post_norm),
                    std::tuple(o.weight_bias, o.scaled, o.input_scale, o.residual_scale),
                    std::tuple(e.form, e.weight_dtype, e.top_k, e.rows, e.first_token, e.scale),
                    std::tuple(q.format, q.layout, q.group, q.first_row, q.all_rows), pointers,
                    std::vector(o.split.ends, o.split.ends + kMaxRanks));
}

TEST_F(Posts, ArriveAsTheyWereSent) {
  for (const AllReduceOp& sent : {op, with_every_stage()}) {
    Mailbox mailbox{};
    mailbox.write(0x10000, Post::encode(sent, 1000, regions, sent.scaled));
    Post copy{};
    ASSERT_TRUE(mailbox.read(0x10000, copy));
    EXPECT_EQ(fields_of(copy.decode(regions, 1, kMaxRanks)), fields_of(sent));
    EXPECT_EQ(copy.signature.tokens(), 1000);
    EXPECT_EQ(copy.wants_wake(), sent.scaled);
  }
}

// A change to either of these needs a new kLayoutVersion.
TEST_F(Posts, HaveAnAllReducesFieldsAtFixedBits) {
  constexpr std::uint64_t kEps = 0x3E800000;
  constexpr std::uint64_t kBias = 0xBFC00000;
  constexpr std::uint64_t kFloat32 = 2;
  EXPECT_THAT(std::vector(post.words, post.words + post.words_used()),
              ::testing::ElementsAre(Post::kInArena, Post::kAbsent, 0, Post::kInArena | 2048,
                                     Post::kInArena | 3840,
                                     2 | kFloat32 << 32 | 1ULL << 40 | (kEps & 0x7F) << 41,
                                     kEps >> 7 | (kBias & 0x7FFFFF) << 25, kBias >> 23));
}

TEST_F(Posts, HaveADispatchsFieldsAtFixedBits) {
  MoeOp dispatch{.layout = Layout::kGrouped,
                 .wide_ids = true,
                 .experts = 4,
                 .top_k = 1,
                 .tokens = 3,
                 .max_tokens = 5,
                 .hidden = 8,
                 .rows = 77,
                 .alignment = 7,
                 .placement_size = 9,
                 .slots = 2,
                 .side_bytes = {4, 0, 6},
                 .plane_types = 0x1234};
  dispatch.at[MoeOp::kIds] = &arena[64];
  const Post moe = Post::encode(dispatch, regions, true);
  EXPECT_THAT(
      std::vector(moe.words, moe.words + 9),
      ::testing::ElementsAre(3 | 5 << 24, 7 | 9 << 24, 4, 6, 2 << 24,
                             77 | 1ULL << 32 | 2ULL << 35 | 1ULL << 38 | 1ULL << 40 | 0x34ULL << 41,
                             0x1234 >> 7, Post::kInArena | 64, Post::kAbsent));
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
  EXPECT_THAT([&] { return post.decode({staging, regions.arena.first(kArenaBytes - 1)}, 0, 1); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("256 bytes at offset 3840")));
  EXPECT_THAT([&] { return post.decode({regions.staging.first(255), arena}, 0, 1); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("the end of staging at 255")));
}

TEST_F(Posts, WithNoTokensMayNotNameScalesToPad) {
  const Post empty = Post::encode(with_every_stage().rows(2, 0), 2, regions, true);
  EXPECT_THAT([&] { return empty.decode(regions, 1, kMaxRanks); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("scales' token count 9")));
}

TEST_F(Posts, StayInsideTheArenaWhateverBitsAreFlipped) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable
  int refused = 0;
  constexpr int kTrials = 20000;
  for (int trial = 0; trial < kTrials; ++trial) {
    post = Post::encode(trial % 2 == 0 ? op : with_every_stage(), 1000, regions, true);
    Post damaged = post;
    for (int flips = 0; flips < 2; ++flips) {
      const auto word = static_cast<int>(random() % (post.words_used() + 2));
      std::uint64_t& target = word < post.words_used() ? damaged.words[word]
                                                       : (word % 2 == 0 ? damaged.signature.shape
                                                                        : damaged.signature.call);
      target ^= std::uint64_t{1} << (random() % Tagged::kPayloadBits);
    }
    try {
      const AllReduceOp got = damaged.decode(regions, 1, kMaxRanks);
      for_each_operand(got, [&](const std::byte* data, const Operand& operand) {
        const auto within = [&](std::span<std::byte> region) {
          return data >= region.data() && data + operand.bytes() <= region.data() + region.size();
        };
        ASSERT_TRUE(data == nullptr || within(arena) || within(staging));
      });
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, kTrials);
}

}  // namespace
}  // namespace commd
