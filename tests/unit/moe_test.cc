// The MoE kernels between guard zones. tests/python has their results in detail.
#include <gmock/gmock.h>

#include <random>
#include <set>

#include "kernels/moe/sources.h"
#include "proto/ipc/mailbox.h"
#include "tests/unit/rig.h"

namespace commd::testing {
namespace {

constexpr int kExperts = 7;
constexpr int kTopK = 3;
constexpr std::int64_t kSlotBytes = 12 * kMiB;

/// One rank's dispatch, and a combine of what that gives it.
struct Trip {
  Trip(const Rig& rig, int rank, Layout layout, int max_tokens, int hidden)
      : dispatch{.layout = layout,
                 .sm_budget = 2,
                 .rank = rank,
                 .world_size = rig.world_size(),
                 .experts = kExperts,
                 .top_k = kTopK,
                 .tokens = max_tokens / (rank + 1),
                 .max_tokens = max_tokens,
                 .hidden = hidden} {
    dispatch.rows = static_cast<int>(worst_case_rows(dispatch));
    std::mt19937 random(rank);
    std::vector<std::int32_t> ids;
    Numbers x;
    for (int token = 0; token < dispatch.tokens; ++token) {
      std::set<int> rows;
      for (int k = 0; k < kTopK; ++k) {
        const int id = ids.emplace_back(static_cast<int>(random() % (kExperts + 1)) - 1);
        if (id >= 0)
          rows.insert(dispatch.is_expanded() || rig.world_size() >= kExperts ? id : id / 4);
      }
      for (int i = 0; i < hidden; ++i)
        expected.push_back(x.emplace_back(1 + random() % 60) * static_cast<int>(rows.size()));
    }
    const auto array = [&](DType dtype, const Numbers& numbers) {
      std::byte* data = arrays.emplace_back(rig.place(), dtype, numbers).data();
      return numbers.empty() ? nullptr : data;
    };
    for (const int operand : {MoeOp::kIds, MoeOp::kSources, MoeOp::kHandle})
      dispatch.at[operand] = array(DType::kFloat32, Numbers(dispatch.bytes(operand) / 4));
    copy(rig.place(), dispatch.at[MoeOp::kIds], ids.data(), ids.size() * 4);
    dispatch.at[MoeOp::kInput] = array(DType::kBFloat16, x);
    dispatch.at[MoeOp::kOutput] =
        array(DType::kBFloat16, Numbers(dispatch.bytes(MoeOp::kOutput) / 2));

    combine = dispatch;
    combine.kind = OpKind::kCombine;
    std::ranges::fill(combine.at, nullptr);
    combine.at[MoeOp::kOldHandle] = dispatch.at[MoeOp::kHandle];
    combine.at[MoeOp::kInput] = dispatch.at[MoeOp::kOutput];
    combine.at[MoeOp::kOutput] = array(DType::kBFloat16, Numbers(x.size(), 77));
  }

  /// Also checks every guard zone.
  [[nodiscard]] Numbers result() const {
    Numbers last;
    for (const Array& array : arrays) last = array.read();
    return last;
  }

  MoeOp dispatch;
  MoeOp combine;
  std::vector<Array> arrays;
  Numbers expected;
};

COMMD_ON_EACH_BACKEND(MoeKernels);

TEST_P(MoeKernels, BringEachTokenBackOnceForEachOfItsRows) {
  Rig rig(GetParam(), 2, kSlotBytes);
  for (const Layout layout :
       {Layout::kFlat, Layout::kBatched, Layout::kGrouped, Layout::kRankMajor}) {
    const bool wraps = layout == Layout::kFlat;
    for (const int hidden : {1031, 64}) {
      const std::array trips{Trip(rig, 0, layout, wraps ? 600 : 9, hidden),
                             Trip(rig, 1, layout, wraps ? 600 : 9, hidden)};
      for (const Trip& trip : trips) {
        rig.enqueue(trip.dispatch.rank, trip.dispatch);
        for (const Half half : {Half::kSend, Half::kReceive})
          rig.enqueue(trip.combine.rank, trip.combine, half);
      }
      rig.run();
      ASSERT_EQ(rig.fault(), "");
      for (const Trip& trip : trips) EXPECT_TRUE(identical(trip.result(), trip.expected));
    }
  }
}

TEST_P(MoeKernels, RunOnMoreRanksThanThereAreExperts) {
  Rig rig(GetParam(), kMaxRanks, 8 * kMiB);
  for (const Layout layout : {Layout::kFlat, Layout::kGrouped}) {
    std::vector<Trip> trips;
    trips.reserve(kMaxRanks);
    for (int rank = 0; rank < kMaxRanks; ++rank) trips.emplace_back(rig, rank, layout, 12, 64);
    // Two of so many streams may share a queue, where a combine could hold up a dispatch.
    for (const auto op : {&Trip::dispatch, &Trip::combine}) {
      for (const Trip& trip : trips) rig.enqueue(trip.dispatch.rank, trip.*op);
      rig.run();
    }
    ASSERT_EQ(rig.fault(), "");
    for (const Trip& trip : trips) EXPECT_TRUE(identical(trip.result(), trip.expected));
  }
}

TEST(CudaMoeKernels, StayInBoundsWhateverIsInTheCountsAndTables) {
  if (!is_available(Place::kCuda)) GTEST_SKIP() << "no GPU";
  int faults = 0;
  for (int trial = 0; trial < 8; ++trial) {
    Rig rig(Place::kCuda, 2, kSlotBytes);
    const auto layout = static_cast<Layout>(trial % 4);
    // So many tokens are pulled.
    const std::array trips{Trip(rig, 0, layout, 2000, 64), Trip(rig, 1, layout, 2000, 64)};
    for (const Trip& trip : trips) rig.enqueue(trip.dispatch.rank, trip.dispatch, Half::kSend);
    rig.run();
    std::mt19937 random(trial);
    std::vector<std::uint32_t> noise(256);
    for (std::uint32_t& word : noise) word = trial < 4 ? random() : random() % kExperts;
    auto* slot = reinterpret_cast<std::byte*>(&rig.group(0).slot(0, 1));
    constexpr std::int64_t kCounts = offsetof(MoeSlot, counts);
    constexpr std::int64_t kPeersCounts = kCounts + sizeof(MoeSlot::counts) / 2;
    for (const std::int64_t offset : {kCounts, kPeersCounts, kMoeTablesOffset})
      copy(Place::kCuda, slot + offset, noise.data(), noise.size() * 4);
    for (const Trip& trip : trips) {
      rig.enqueue(trip.dispatch.rank, trip.dispatch, Half::kReceive);
      rig.enqueue(trip.combine.rank, trip.combine);
    }
    rig.run();
    for (const Trip& trip : trips) EXPECT_EQ(trip.result().size(), trip.expected.size());
    faults += rig.fault().empty() ? 0 : 1;
  }
  EXPECT_GT(faults, 0);
}

TEST(Offers, AreFollowedOnlyIntoMemoryThatIsThere) {
  const Rig rig(Place::kHost, 2, kSlotBytes);
  const Trip trip(rig, 0, Layout::kFlat, 40, 64);
  const Slot& slot = rig.group(0).slot(1, 0);
  const auto* base = reinterpret_cast<const std::byte*>(&slot);
  const MoePlan plan = make_plan(trip.dispatch, rig.group(0), {}, {}, false);
  const auto follow = [&](auto change) {
    Offer offer = plan.offer;
    change(offer);
    Source source{};
    const FaultKind kind =
        follow_offer(trip.dispatch, plan, rig.group(0), {}, slot, 1, 0, 0, 0, offer, source);
    EXPECT_EQ(source.rows, kind == FaultKind::kNone ? base + offer.rows_offset : nullptr);
    return kind;
  };
  constexpr std::int64_t kLastStart = kSlotBytes - 40 * 128;
  EXPECT_EQ(follow([](Offer& o) { o.rows_offset = kLastStart; }), FaultKind::kNone);
  for (const std::int64_t offset :
       {kLastStart + 16, kLastStart - 8, std::int64_t{-16}, INT64_MAX - 15})
    EXPECT_EQ(follow([&](Offer& o) { o.rows_offset = offset; }), FaultKind::kBadOffer);
  EXPECT_EQ(follow([](Offer& o) { o.table_offset = kSlotBytes - 16; }), FaultKind::kBadOffer);
  EXPECT_EQ(follow([](Offer& o) { o.ring_tokens = 0; }), FaultKind::kBadOffer);
  EXPECT_EQ(follow([](Offer& o) { o.tokens = -1; }), FaultKind::kBadOffer);
  EXPECT_EQ(follow([](Offer& o) { o.tokens = 41; }), FaultKind::kTooManyTokens);
}

TEST(MoeCalls, ReleaseTheNextKernelEarlyOnlyOnAGpuOfTheirOwn) {
  for (const Release asked : {Release::kOncePeersRun, Release::kAtStart}) {
    MoeOp op;
    op.earliest_release = asked;
    EXPECT_EQ(safe_release(op, {.ranks_per_gpu = 1}), asked);
    EXPECT_EQ(safe_release(op, {.ranks_per_gpu = 2}), Release::kAtExit);
  }
}

TEST(MoePosts, StayInsideTheArenaWhateverBitsAreFlipped) {
  alignas(256) static std::array<std::byte, 65536> arena;
  MoeOp op{.world_size = 2,
           .experts = 4,
           .top_k = 2,
           .tokens = 3,
           .max_tokens = 4,
           .hidden = 64,
           .rows = 8,
           .side_bytes = {4}};
  for (const int operand : {+MoeOp::kIds, +MoeOp::kInput, MoeOp::kInput + 1, +MoeOp::kOutput,
                            MoeOp::kOutput + 1, +MoeOp::kHandle})
    op.at[operand] = &arena.at(operand * 3200);
  const Post post = Post::encode(op, {{}, arena}, false);
  EXPECT_THAT(post.decode_moe({{}, arena}, 0, 2).at, ::testing::ElementsAreArray(op.at));
  EXPECT_THROW(static_cast<void>(post.decode({{}, arena}, 0, 1)), Error);

  int refused = 0;
  for (int bit = 0; bit < (Post::kWords + 2) * Tagged::kPayloadBits; ++bit) {
    Post damaged = post;
    const int word = bit / Tagged::kPayloadBits;
    std::uint64_t& header = word % 2 == 0 ? damaged.signature.shape : damaged.signature.call;
    (word < Post::kWords ? damaged.words[word] : header) ^= std::uint64_t{1}
                                                            << bit % Tagged::kPayloadBits;
    try {
      const MoeOp got = damaged.decode_moe({{}, arena}, 0, 2);
      for (int operand = 0; operand < MoeOp::kOperands; ++operand) {
        const std::byte* at = got.at[operand];
        ASSERT_TRUE(at == nullptr ||
                    (at >= arena.data() && got.bytes(operand) <= arena.end() - at));
      }
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace commd::testing
