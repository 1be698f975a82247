#include "daemon/relay/ends.h"

#include <gmock/gmock.h>

#include "commd/error.h"

namespace commd::daemon {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

class TwoEnds : public testing::Test {
 protected:
  TwoEnds() {
    const nccl::UniqueId id = library_.make_id();
    silent_.add(id, 2, 0, queue_);
    waiting_.add(id, 2, 1, queue_);
    while (!silent_.is_ready(0) || !waiting_.is_ready(0)) std::this_thread::sleep_for(1ms);
    waiting_.hold(0).end.receive(&word_, sizeof word_, 0);
  }

  void look_for(Clock::duration time) const {
    for (const auto end = Clock::now() + time; Clock::now() < end && !waiting_.is_ready(0);)
      std::this_thread::sleep_for(1ms);
  }

  const nccl::Library library_{COMMD_HOST_NCCL};
  Executor executor_{host_platform()};
  QueueBudget budget_;
  const Site site_{host_platform(), executor_, budget_, library_};
  int word_ = 0;
  const Queue queue_{host_platform(), 0};
  Ends silent_{site_};
  Ends waiting_{site_};
};

TEST_F(TwoEnds, AreAbortedThoughAPauseAndACallOfAnotherAreStuck) {
  const auto paused = executor_.pause_devices();
  silent_.add(library_.make_id(), 1, 0, queue_);
  const Ends::Held other = silent_.hold(1);
  silent_.abort();
  EXPECT_THAT([&] { look_for(60s); }, ThrowsMessage<Error>(HasSubstr("a peer has gone")));
  EXPECT_THAT([&] { silent_.end_kernels(); },
              ThrowsMessage<Error>(HasSubstr("did not finish in time")));
}

TEST_F(TwoEnds, KeepMemoryFromBeingFreedUntilTheirDeadlineAbortsThem) {
  const auto token = std::make_shared<int>();
  auto memory = executor_.make<std::shared_ptr<int>>(token);
  waiting_.begin_kernels(0s);
  memory.reset();
  EXPECT_EQ(token.use_count(), 2);
  EXPECT_THAT([&] { look_for(60s); }, ThrowsMessage<Error>(HasSubstr("did not finish in time")));
  while (token.use_count() > 1) std::this_thread::sleep_for(1ms);
}

TEST_F(TwoEnds, OutlastADeadlineThatWasMet) {
  silent_.begin_kernels(0s);
  silent_.end_kernels();
  look_for(1500ms);
  const int sent = 7;
  silent_.hold(0).end.send(&sent, sizeof sent, 1);
  look_for(60s);
  EXPECT_EQ(word_, 7);
}

}  // namespace
}  // namespace commd::daemon
