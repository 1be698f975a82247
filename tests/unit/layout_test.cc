#include <gmock/gmock.h>

#include "commd/error.h"
#include "daemon/spec/sizing.h"
#include "kernels/base/text.h"
#include "kernels/moe/exchange.h"
#include "proto/convert.h"
#include "proto/ipc/segments.h"

namespace commd::daemon {
namespace {

using ::testing::ElementsAre;

/// Clients and daemons of different ages share these. A change needs a new layout version.
TEST(LayoutVersion9, StaysAsItIs) {
  EXPECT_THAT((std::array{sizeof(RankStatus), sizeof(Fault), sizeof(StatusPage), sizeof(Mailbox),
                          sizeof(Gate), sizeof(MemoryInUse)}),
              ElementsAre(128, 56, 4352, 384, 42240, 56));
  EXPECT_THAT((std::array{offsetof(SharedPage, started), offsetof(SharedPage, change),
                          offsetof(SharedPage, announced), offsetof(SharedPage, memory_in_use),
                          offsetof(SharedPage, mailboxes), offsetof(SharedPage, gates)}),
              ElementsAre(4352, 4416, 4432, 4440, 9600, 15744));
  EXPECT_THAT(
      (std::array{offsetof(Slot, barrier), offsetof(Slot, headers), offsetof(Slot, steps),
                  offsetof(Slot, partials), offsetof(Slot, claims), offsetof(Slot, input_offers)}),
      ElementsAre(42240, 43008, 43264, 76032, 207104, 207360));
  EXPECT_THAT((std::array{sizeof(Offer), sizeof(Signal), offsetof(MoeSlot, signals),
                          offsetof(MoeSlot, counts)}),
              ElementsAre(48, 64, 207872, 338944));
}

v1::BufferSpec with_arena(std::int64_t mebibytes) {
  return to_proto(2, {8, 8, DType::kFloat32}, mebibytes * kMiB);
}

TEST(Layouts, KeepEveryChunkThatFits) {
  v1::Layout layout;
  const auto resize = [&](std::int64_t mebibytes) {
    const v1::Layout next = plan_layout(with_arena(mebibytes), false, 2 * kMiB, layout);
    const bool took = takes_memory(layout, next);
    layout = next;
    std::vector<std::int64_t> chunks;
    for (const std::int64_t bytes : next.arena().chunk_bytes()) chunks.push_back(bytes / kMiB);
    return std::tuple(chunks, next.arena().kept(), took);
  };
  using Chunks = std::vector<std::int64_t>;
  EXPECT_EQ(resize(4), std::tuple(Chunks{4}, 0, false));
  EXPECT_EQ(resize(9), std::tuple(Chunks{4, 6}, 1, false));
  EXPECT_EQ(resize(10), std::tuple(Chunks{4, 6}, 2, false));
  EXPECT_EQ(resize(6), std::tuple(Chunks{4, 2}, 1, true));
  EXPECT_EQ(resize(4), std::tuple(Chunks{4}, 1, true));
  EXPECT_EQ(resize(0), std::tuple(Chunks{}, 0, true));
}

TEST(Layouts, FromAReturningWorkerMustAddUp) {
  const auto check = [](std::initializer_list<std::int64_t> arena_chunks) {
    v1::Membership membership;
    *membership.mutable_spec() = with_arena(4);
    *membership.mutable_layout() = plan_layout(membership.spec(), false, 2 * kMiB);
    membership.mutable_layout()->mutable_arena()->mutable_chunk_bytes()->Assign(
        arena_chunks.begin(), arena_chunks.end());
    validate_layout(membership, 2 * kMiB);
  };
  EXPECT_NO_THROW(check({2 * kMiB, 2 * kMiB}));
  EXPECT_THROW(check({2 * kMiB}), Error);
  EXPECT_THROW(check({3 * kMiB, kMiB}), Error);
  EXPECT_THROW(check({6 * kMiB, -2 * kMiB}), Error);
  EXPECT_THROW(check({INT64_MAX, INT64_MAX, 4 * kMiB + 2}), Error);
}

TEST(Sizes, ReadAsPeopleWriteThem) {
  const std::map<std::string, std::int64_t> sizes{{"0", 0},
                                                  {"4096", 4096},
                                                  {"12 B", 12},
                                                  {"512MiB", 536870912},
                                                  {"512Mi", 536870912},
                                                  {"512 mib", 536870912},
                                                  {"2 GB", 2000000000},
                                                  {"2G", 2000000000},
                                                  {"1.5GiB", 1610612736},
                                                  {"0.1 kB", 100},
                                                  {"1Ti", 1099511627776}};
  for (const auto& [text, bytes] : sizes) EXPECT_EQ(parse_bytes(text), bytes) << text;
  for (const char* text : {"", "MiB", "-1", "1.5", "1,5 GB", "1.2.3 GB", "1e3", "2 GBs", "2 i",
                           "2 XB", "1 024", "9999999 TiB"}) {
    EXPECT_THROW(parse_bytes(text), Error) << text;
  }
}

}  // namespace
}  // namespace commd::daemon
