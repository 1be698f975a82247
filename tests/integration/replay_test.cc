// Workers that only replay graphs, on the host backend. A replay is a launch with the capacity of
// its capture that the client library never sees, so only the gate stands between it and a change.
#include <gmock/gmock.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <future>
#include <random>

#include "client/control/control_thread.h"
#include "client/launch/staging.h"
#include "kernels/core/fault_report.h"
#include "tests/support/folder.h"

namespace commd::client {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Stub = Connection::Stub;

constexpr std::int64_t kHidden = 1024;
constexpr int kWorldSize = 2;

struct Worker {
  Worker(const std::string& socket, int rank, Launch launch)
      : attachment({{socket, "default"},
                    Backend::kHost,
                    "tp",
                    to_proto(kWorldSize, {512, kHidden, DType::kFloat32}, {}),
                    {.rank = rank, .launch = launch, .timeout_s = 20}}) {}

  [[nodiscard]] std::string fault() const {
    const auto error = read_fault(attachment.memory->status(), "tp");
    return error ? error->what() : "";
  }

  Attachment attachment;
  CallSequencer sequencer{Capacity::of(attachment.membership)};
  MaskWatch rank_mask{"tp", *attachment.memory, 0};
  Watchdog watchdog{"tp", *attachment.memory, rank_mask, {}};
  ResetNews resets{attachment.name(), *attachment.memory, attachment.membership.revision()};
  ControlThread control_thread{attachment, sequencer, watchdog, rank_mask, resets};
};

class Graph {
 public:
  Graph(Worker& worker, std::int64_t tokens)
      : worker_(worker),
        capacity_(worker.sequencer.admit_other().capacity),
        data_(tokens * kHidden) {
    auto* bytes = reinterpret_cast<std::byte*>(data_.data());
    op_ = {.dtype = DType::kFloat32,
           .tokens = tokens,
           .hidden = kHidden,
           .input = bytes,
           .output = bytes};
    RankMemory& memory = *worker.attachment.memory;
    const std::int64_t extent_bytes =
        memory.is_inline() ? kMiB : plan_handoff(memory, capacity_, op_, tokens).extent_bytes;
    noted_ = memory.live_graphs.add(
        {extent_bytes, Signature::make(op_.kind, op_.dtype, op_.algorithm, tokens, kHidden, 0)});
  }

  /// Sums `value` over the ranks. NaN if that failed, and -1 if the elements differ.
  float replay(float value) {
    std::ranges::fill(data_, value);
    worker_.attachment.launcher->run(op_, capacity_, nullptr);
    const auto same = [&](float other) {
      return std::isnan(data_[0]) ? std::isnan(other) : other == data_[0];
    };
    return std::ranges::all_of(data_, same) ? data_[0] : -1;
  }

 private:
  Worker& worker_;
  Capacity capacity_;
  std::vector<float> data_;
  AllReduceOp op_;
  std::shared_ptr<const LiveGraphs::Extent> noted_;
};

class Replays : public ::testing::TestWithParam<Launch> {
 protected:
  using Graphs = std::array<Graph, kWorldSize>;

  void SetUp() override {
    const std::array<const char*, 6> arguments{COMMD_DAEMON, "--backend",    "host",
                                               "--socket",   socket.c_str(), nullptr};
    ASSERT_EQ(posix_spawn(&daemon, COMMD_DAEMON, nullptr, nullptr,
                          const_cast<char**>(arguments.data()), environ),
              0);
    for (int tries = 0; tries < 2000 && !std::filesystem::exists(socket); ++tries)
      std::this_thread::sleep_for(10ms);
    std::this_thread::sleep_for(10ms);
    auto second = std::async(std::launch::async, [&] { join(1); });
    join(0);
    second.get();
  }

  void TearDown() override {
    workers = {};
    if (daemon == 0) return;  // Or the signal would go to the whole process group.
    kill(daemon, SIGTERM);
    int status = -1;
    waitpid(daemon, &status, 0);
    EXPECT_EQ(status, 0);
  }

  void join(int rank) { workers.at(rank) = std::make_unique<Worker>(socket, rank, GetParam()); }
  Graphs capture(std::int64_t tokens) {
    return {Graph(*workers[0], tokens), Graph(*workers[1], tokens)};
  }

  static float replay(Graphs& graphs) {
    auto second = std::async(std::launch::async, [&] { return graphs[1].replay(2); });
    const float first = graphs[0].replay(1);
    EXPECT_THAT(second.get(), ::testing::NanSensitiveFloatEq(first));
    return first;
  }

  template <class Request, class Response>
  Response ask(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
               Request request = {}) {
    request.mutable_key()->set_name("tp");
    return Connection(socket).call(method, request);
  }

  v1::ChangeReport resize(std::int64_t max_tokens, bool force = false, bool dry_run = false) {
    v1::ResizeBufferRequest request;
    request.set_max_tokens(max_tokens);
    request.mutable_options()->set_force(force);
    request.mutable_options()->set_dry_run(dry_run);
    return ask(&Stub::ResizeBuffer, request).report();
  }

  testing::Folder folder;
  std::string socket = folder / "socket";
  pid_t daemon = 0;
  std::array<std::unique_ptr<Worker>, kWorldSize> workers;
};

INSTANTIATE_TEST_SUITE_P(, Replays, ::testing::Values(Launch::kInline, Launch::kDaemon),
                         [](const auto& info) {
                           return info.param == Launch::kInline ? "inline" : "daemon";
                         });

TEST_P(Replays, SurviveGrowingShrinkingAndSuspending) {
  Graphs graphs = capture(64);
  EXPECT_EQ(replay(graphs), 3);
  resize(4096);
  EXPECT_EQ(replay(graphs), 3);
  resize(64);
  EXPECT_EQ(replay(graphs), 3);
  ask(&Stub::SuspendBuffer);
  ask(&Stub::ResumeBuffer);
  EXPECT_EQ(replay(graphs), 3);
}

TEST_P(Replays, WhileSuspendedArePoisonedAndWorkAgainAfterAReset) {
  Graphs graphs = capture(8);
  ask(&Stub::SuspendBuffer);
  EXPECT_TRUE(std::isnan(replay(graphs)));
  EXPECT_THAT(workers[0]->fault(), HasSubstr("replayed all_reduce #1 while it was suspended"));
  ask(&Stub::ResumeBuffer);
  EXPECT_TRUE(std::isnan(replay(graphs)));
  ask(&Stub::ResetBuffer);
  EXPECT_EQ(replay(graphs), 3);
}

TEST_P(Replays, KeepAShrinkFromSpoilingThemUnlessItIsForced) {
  if (GetParam() == Launch::kInline) GTEST_SKIP() << "every host slot holds any call";
  Graphs small = capture(16);
  {
    Graphs large = capture(512);
    EXPECT_THAT([&] { resize(16); },
                ThrowsMessage<Error>(HasSubstr(
                    "has captured all_reduce of 512 x 1024 float32, which needs 2.3 MiB")));
    EXPECT_FALSE(resize(16, false, true).objections().empty());
    EXPECT_EQ(replay(large), 3);

    resize(16, true);
    EXPECT_EQ(replay(small), 3);
    EXPECT_TRUE(std::isnan(replay(large)));
    EXPECT_THAT(workers[1]->fault(),
                HasSubstr("512 x 1024 float32, which was captured before the buffer shrank"));
    ask(&Stub::ResetBuffer);
    resize(512);
    EXPECT_EQ(replay(large), 3);
  }
  for (const auto& worker : workers) worker->watchdog.wake();  // On a GPU it looks by itself.
  std::this_thread::sleep_for(100ms);
  EXPECT_TRUE(resize(16).needed());
  EXPECT_EQ(replay(small), 3);
}

TEST_P(Replays, GoOnWithAReplacementAfterAReset) {
  Graph survivor(*workers[0], 8);
  workers[1].reset();
  EXPECT_TRUE(std::isnan(survivor.replay(1)));
  EXPECT_THAT(workers[0]->fault(), HasSubstr("rank 1"));
  auto replacement = std::async(std::launch::async, [&] {
    join(1);
    return Graph(*workers[1], 8).replay(4);
  });
  ask(&Stub::ResetBuffer);
  EXPECT_EQ(survivor.replay(1), 5);
  EXPECT_EQ(replacement.get(), 5);
}

TEST_P(Replays, ThatNeverStopAreFailedByAForcedSuspend) {
  Graphs graphs = capture(4);
  const auto traffic = [&](const std::stop_token& stop, int rank) {
    for (; !stop.stop_requested(); std::this_thread::yield()) {
      const float sum = graphs.at(rank).replay(1);
      ASSERT_TRUE(sum == 2 || std::isnan(sum)) << sum;
    }
  };
  const std::jthread first(traffic, 0);
  const std::jthread second(traffic, 1);
  v1::SuspendBufferRequest request;
  request.mutable_options()->set_force(true);
  EXPECT_TRUE(ask(&Stub::SuspendBuffer, request).buffer().suspended());
}

/// Force does not wait for a lull, so its swaps fall between and among the replays.
TEST_P(Replays, ThatMeetASwapOfMemoryWaitForIt) {
  Graphs graphs = capture(4);
  std::atomic<int> last_step = INT_MAX;
  std::atomic<int> step_now = 0;
  const auto traffic = [&](int rank) {
    std::mt19937 random(rank);
    for (int step = 1; step <= last_step; step_now = ++step) {
      std::this_thread::sleep_for(std::chrono::microseconds(2000 + random() % 200));
      if (graphs.at(rank).replay(static_cast<float>(step)) != static_cast<float>(2 * step))
        return false;
    }
    return true;
  };
  auto first = std::async(std::launch::async, traffic, 0);
  auto second = std::async(std::launch::async, traffic, 1);
  for (int round = 0; round < 40 && workers[0]->fault().empty(); ++round) {
    EXPECT_NO_THROW(resize(2048));
    EXPECT_NO_THROW(resize(100 - round, true));
  }
  last_step = step_now + 10;
  const bool right = first.get() && second.get();
  // On a crowded machine force may find no gap in time, and then it says so.
  EXPECT_TRUE(right || workers[0]->fault().find("by force in mid-traffic") != std::string::npos)
      << workers[0]->fault();
  EXPECT_GT(step_now, 10);
}

}  // namespace
}  // namespace commd::client
