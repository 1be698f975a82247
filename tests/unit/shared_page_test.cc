#include "proto/ipc/shared_page.h"

#include <gtest/gtest.h>

#include <array>
#include <memory>

#include "proto/ipc/presence.h"
#include "proto/platform/platform.h"

namespace commd {
namespace {

TEST(Presence, EndsWithTheLockUnlessTheRankDeparted) {
  const UniqueFd file = host_platform().allocate(0, SharedPage::kBytes);
  const auto page = std::make_unique<SharedPage>();
  std::array<UniqueFd, 3> ranks;
  for (int rank = 0; rank < 3; ++rank) ranks.at(rank) = announce_presence(file, *page, rank);
  if (!ranks[0]) GTEST_SKIP() << "no open file description locks";
  EXPECT_EQ(find_dead(file.get(), *page, first_ranks(4)), 0);
  page->status.departed = only(2);
  ranks[1] = {};
  ranks[2] = {};
  EXPECT_EQ(find_dead(file.get(), *page, first_ranks(4)), only(1));
}

TEST(ChangeDecisions, GoToWhoeverSettlesFirst) {
  ChangeDecision decision{};
  const std::uint64_t first = decision.open();
  EXPECT_FALSE(decision.settle(first, ChangeDecision::kAborted));
  EXPECT_FALSE(decision.settle(first, ChangeDecision::kCommitted));
  const std::uint64_t second = decision.open();
  EXPECT_FALSE(decision.settle(first, ChangeDecision::kAborted));
  EXPECT_TRUE(decision.settle(second, ChangeDecision::kCommitted));
  EXPECT_TRUE(decision.settle(second, ChangeDecision::kAborted));
}

}  // namespace
}  // namespace commd
