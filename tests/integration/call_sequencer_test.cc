#include "client/memory/call_sequencer.h"

#include <gtest/gtest.h>

#include <future>

namespace commd::client {
namespace {

using namespace std::chrono_literals;

std::int64_t call(CallSequencer& sequencer, bool fits = true) {
  return sequencer.admit_call([&](const Capacity&) { return fits; }).capacity.shape.max_tokens;
}

TEST(CallSequencers, OfRanksThatAreApartSwitchAtTheSameCall) {
  CallSequencer ahead({.shape = {1}});
  CallSequencer behind({.shape = {1}});
  for (int i = 0; i < 2; ++i) call(ahead);
  const std::uint64_t first_call = std::max(ahead.hold(false).calls, behind.hold(false).calls) + 1;
  for (CallSequencer* rank : {&ahead, &behind}) rank->release_from_call({.shape = {2}}, first_call);

  EXPECT_EQ(ahead.admit_capture().capacity.shape.max_tokens, 1);
  EXPECT_EQ(call(ahead), 2);
  EXPECT_EQ(ahead.admit_capture().capacity.shape.max_tokens, 2);
  for (const int expected : {1, 1, 2}) {
    EXPECT_EQ(behind.admit_capture().capacity.shape.max_tokens, 1);
    EXPECT_EQ(call(behind), expected);
  }
}

TEST(CallSequencers, HoldOnlyTheCallsThatGrowthWouldChange) {
  CallSequencer sequencer({.shape = {1}});
  sequencer.hold(false);
  EXPECT_EQ(call(sequencer), 1);
  auto oversize = std::async(std::launch::async, [&] { return call(sequencer, false); });
  EXPECT_EQ(oversize.wait_for(50ms), std::future_status::timeout);
  sequencer.release_from_call({.shape = {2}}, 1);
  EXPECT_EQ(oversize.get(), 2);
}

TEST(CallSequencers, LetAGraphBeCapturedRightAfterAResizeOrAResume) {
  CallSequencer grown({.shape = {1}});
  for (const int max_tokens : {2, 3}) grown.release_from_call({.shape = {max_tokens}}, 1);
  grown.agree_on({.shape = {2}});
  EXPECT_EQ(grown.admit_capture().capacity.shape.max_tokens, 2);

  CallSequencer sequencer({.suspended = true});
  sequencer.release_from_call({}, 1);
  EXPECT_FALSE(sequencer.admit_capture().capacity.suspended);
}

}  // namespace
}  // namespace commd::client
