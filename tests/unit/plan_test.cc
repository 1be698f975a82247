// The CUDA kernels trust their plan. These need no GPU, and cover GPUs that ranks do not share.
#include "kernels/all_reduce/plan.h"

#include <gtest/gtest.h>

namespace commd::gpu {
namespace {

int waiting_blocks(const Plan& plan) {
  return plan.only_tile_packets > 0 ? plan.block_rows * plan.parts : plan.fixed_channels;
}

void expect_sound(const AllReduceOp& op, const Group& group, const GpuShare& share) {
  const Plan plan = make_plan(op, group, share);
  SCOPED_TRACE(::testing::Message() << group.world_size << " ranks, " << op.tokens << " x "
                                    << op.hidden << ", budget " << op.sm_budget);
  const int blocks = plan.block_rows * plan.parts;
  const std::int64_t elements = std::int64_t{plan.rows} * plan.row_elements;
  if (op.is_split()) {
    EXPECT_GE(elements, op.hidden * op.split.most() * (op.has_residual() ? group.world_size : 1));
  } else {
    EXPECT_EQ(elements, op.tokens * op.hidden);
  }
  EXPECT_GE(plan.parts * plan.part_packets * kPacketBytes,
            plan.row_elements * element_bytes(op.dtype));
  EXPECT_LE(std::int64_t{plan.slot_rows} * plan.slot_row_packets * kPacketBytes,
            group.payload_bytes());
  EXPECT_GE(plan.slot_rows, std::min(plan.rows, kRingTurns * plan.row_step));
  EXPECT_TRUE(plan.threads % 32 == 0 && plan.helper_threads % 32 == 0);
  EXPECT_EQ(plan.helper_threads == 0, plan.only_tile_packets != 0);
  EXPECT_TRUE(plan.parts == 1 || (plan.rows <= plan.row_step && blocks <= Slot::kMaxSplitBlocks));
  EXPECT_LE(blocks, op.sm_budget > 0 && op.sm_budget < share.sm_count ? op.sm_budget : kMaxBlocks);

  EXPECT_TRUE(
      plan.only_tile_packets == 0 ||
      (plan.rows == plan.row_step && plan.part_packets <= plan.only_tile_packets * plan.threads));
  EXPECT_LE(plan.parts, 32);  // One lane of a warp tells each part.

  EXPECT_TRUE(plan.only_tile_packets != 0 || plan.row_step == plan.block_rows * plan.teams);
  EXPECT_LT(grid_code(plan), 1U << 20);

  const int operations = op.sm_budget == 0 ? 2 : 1;
  EXPECT_LE(std::max(operations * waiting_blocks(plan), blocks) * share.ranks_per_gpu,
            share.sm_count * (kThreadsPerSm / (plan.teams * (plan.threads + plan.helper_threads))));
  const std::uint64_t last = plan.row_packets - 1;
  if (const auto in_place = plan_in_place(op, plan, group.world_size)) {
    const std::int64_t rows =
        std::min(plan.rows, kRingTurns * in_place->round_turns * plan.row_step);
    EXPECT_GE(in_place->round_turns, 1);
    EXPECT_GE(in_place->segment_packets * group.world_size, plan.row_packets);
    EXPECT_LE(Slot::kPayloadOffset + rows * in_place->segment_packets * kPacketBytes,
              extent_bytes(plan));
  }
  EXPECT_EQ(last * plan.piece_reciprocal >> 32, last / plan.piece_packets);
}

TEST(Plan, CoversTheCallFitsTheSlotAndIsResident) {
  for (int world_size = 1; world_size <= kMaxRanks; ++world_size) {
    for (const std::int64_t hidden : {1, 64, 1001, 2880, 4096, 7168, 16384, 32768}) {
      for (const std::int64_t tokens :
           std::initializer_list<std::int64_t>{0, 1, 7, 33, 256, 2049, kMaxTokens}) {
        for (int variant = 0; variant < 144 && !HasFailure(); ++variant) {
          int rest = variant;
          const auto pick = [&]<class T>(std::initializer_list<T> choices) {
            const int count = static_cast<int>(choices.size());
            return choices.begin()[std::exchange(rest, rest / count) % count];
          };
          const AllReduceOp op{
              .kind = pick({OpKind::kAllReduce, OpKind::kAllReduceRmsNorm}),
              .dtype = pick({DType::kBFloat16, DType::kFloat32}),
              .algorithm = pick({Algorithm::kAuto, Algorithm::kOneShot, Algorithm::kTwoShot}),
              .sm_budget = pick({0, 5, 1000}),
              .tokens = tokens,
              .hidden = hidden};
          const Group group{.slot_bytes = pick({2 * kMiB, Slot::kMaxBytes}),
                            .world_size = world_size};
          expect_sound(op, group, {108, pick({1, world_size})});
        }
      }
    }
  }
}

TEST(Plan, IsSoundWithEveryStageAndForUnevenCounts) {
  for (int world_size = 1; world_size <= kMaxRanks; ++world_size) {
    for (const std::int64_t hidden : {1, 1001, 7168, 32768}) {
      for (const int tokens : {0, 1, 33, 2049, kMaxRankTokens}) {
        for (const OpKind kind : {OpKind::kAllReduceSandwich, OpKind::kAllGatherSandwich,
                                  OpKind::kAllGather, OpKind::kReduceScatter}) {
          for (const Algorithm algorithm : {Algorithm::kAuto, Algorithm::kOneShot}) {
            AllReduceOp op{.kind = kind,
                           .dtype = DType::kFloat32,
                           .algorithm = algorithm,
                           .tokens = tokens,
                           .hidden = hidden};
            std::vector<int> counts(world_size);
            counts.back() = tokens;
            if (op.is_split()) op.split = Split::of(0, counts);
            op.norm.applies = op.post_norm.applies = op.has_residual();
            if (op.has_residual()) op.experts.form = Experts::kMapped;
            if (op.has_residual()) op.quantiser.format = NormQuantisation::kFp8Token;
            expect_sound(op, {.slot_bytes = 2 * kMiB, .world_size = world_size}, {108, 1});
            ASSERT_FALSE(HasFailure());
          }
        }
      }
    }
  }
}

TEST(Plan, IsTheSameInEverySlotThatItFitsAndOtherwiseTellsRanksApart) {
  int differing = 0;
  for (const int world_size : {1, 2, 3, 8, 16}) {
    for (const std::int64_t hidden : {64, 1001, 7168, 32768}) {
      for (std::int64_t tokens = 0; tokens < 100'000; tokens += tokens / 3 + 1) {
        const AllReduceOp op{.kind = OpKind::kAllReduceRmsNorm,
                             .sm_budget = tokens % 2 == 0 ? 0 : 100,
                             .tokens = tokens,
                             .hidden = hidden};
        const auto plan_for = [&](std::int64_t slot_bytes) {
          return make_plan(op, {.slot_bytes = slot_bytes, .world_size = world_size}, {132, 1});
        };
        const Plan roomy = plan_for(Slot::kMaxBytes);
        for (std::int64_t bytes = 2 * kMiB; bytes < Slot::kMaxBytes; bytes += 2 * kMiB) {
          const Plan plan = plan_for(bytes);
          const Plan next = plan_for(bytes + 2 * kMiB);
          ASSERT_LE(extent_bytes(plan), bytes);
          ASSERT_TRUE(extent_bytes(roomy) > bytes || plan == roomy) << tokens << " x " << hidden;
          if (plan == next || plan.algorithm != next.algorithm) continue;
          ASSERT_NE(grid_code(plan), grid_code(next)) << tokens << " x " << hidden;
          ++differing;
        }
      }
    }
  }
  EXPECT_GT(differing, 0);
}

TEST(Plan, LeavesHalfOfASharedGpuEmptyForALateRanksMatmul) {
  constexpr int kSms = 132;
  for (int ranks = 2; ranks <= kMaxRanks; ++ranks) {
    for (const std::int64_t hidden : {64, 1024, 4096, 7168}) {
      for (int tokens = 0; tokens < 10'000; tokens += tokens / 8 + 1) {
        for (const OpKind kind :
             {OpKind::kAllReduce, OpKind::kAllReduceRmsNorm, OpKind::kReduceScatter}) {
          AllReduceOp op{.kind = kind, .tokens = tokens, .hidden = hidden};
          if (op.is_split()) op.split = Split::of(0, std::vector(ranks, tokens));
          op.norm.applies = op.has_residual();
          const Group group{.slot_bytes = Slot::kMaxBytes, .world_size = ranks};
          const GpuShare share{kSms, ranks, 0, true};
          const Plan plan = make_plan(op, group, share);
          ASSERT_TRUE((ranks - 1) * waiting_blocks(plan) <= kSms / 2)
              << ranks << " ranks, " << tokens << " x " << hidden;
          expect_sound(op, group, share);
        }
      }
    }
  }
}

TEST(Plan, ChoosesTheAlgorithmByBytesSent) {
  const auto algorithm = [](int world_size, std::int64_t tokens) {
    return choose_algorithm({.tokens = tokens, .hidden = 4096}, world_size);
  };
  EXPECT_EQ(algorithm(2, 100000), Algorithm::kOneShot);  // Two-shot would send as much.
  EXPECT_EQ(algorithm(8, 1), Algorithm::kOneShot);
  EXPECT_EQ(algorithm(8, 128), Algorithm::kTwoShot);
}

}  // namespace
}  // namespace commd::gpu
