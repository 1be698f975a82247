// One GPU cannot show the layouts that users have, so these describe them.
#include "daemon/spec/launch_choice.h"

#include <gmock/gmock.h>

namespace commd::daemon {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

struct Node {
  std::vector<v1::Device> devices;
  std::vector<Join> joins;

  /// Each letter is a rank's GPU. All can reach each other.
  explicit Node(const std::string& gpus, bool mps = false) {
    for (const char gpu : gpus) {
      v1::Device& device = devices.emplace_back();
      device.set_uuid({gpu});
      device.set_sm_count(132);
      device.set_compute_capability(90);
      device.set_mps(mps);
      for (const char peer : gpus) device.add_peer_uuids({peer});
      *joins.emplace_back().mutable_device() = device;
    }
  }

  [[nodiscard]] LaunchChoice choose(v1::Launch requested = v1::LAUNCH_UNSPECIFIED) const {
    return choose_launch(v1::BACKEND_CUDA, requested, joins, devices);
  }
};

TEST(LaunchChoice, AGpuForEachRankWithoutMpsIsInline) {
  const LaunchChoice choice = Node("abcd").choose();
  EXPECT_EQ(choice.launch, v1::LAUNCH_INLINE);
  EXPECT_EQ(choice.warning, "");
  EXPECT_EQ(choice.share.ranks_per_gpu, 1);
}

TEST(LaunchChoice, UnderMpsItIsInlineToo) {
  EXPECT_EQ(Node("ab", true).choose().launch, v1::LAUNCH_INLINE);
  EXPECT_EQ(Node("aa", true).choose().launch, v1::LAUNCH_INLINE);
}

TEST(LaunchChoice, TheDaemonRunsBesideWorkersOnlyIfEveryoneHasMps) {
  Node node("ab", true);
  EXPECT_TRUE(node.choose(v1::LAUNCH_DAEMON).concurrent);
  node.devices[1].set_mps(false);
  EXPECT_FALSE(node.choose(v1::LAUNCH_DAEMON).concurrent);
  EXPECT_THAT(node.choose(v1::LAUNCH_DAEMON).warning, HasSubstr("without MPS"));
}

TEST(LaunchChoice, AWorkerThatSeesOnlyItsOwnGpuNeedsTheDaemonOnceItsImportHasFailed) {
  Node node("ab");
  EXPECT_FALSE(node.choose().is_tentative);
  node.joins[1].mutable_device()->clear_peer_uuids();
  EXPECT_EQ(node.choose().launch, v1::LAUNCH_INLINE);
  EXPECT_TRUE(node.choose().is_tentative);
  node.joins[0].set_cannot_import(true);
  EXPECT_EQ(node.choose().launch, v1::LAUNCH_DAEMON);
  EXPECT_THAT(node.choose().reason, HasSubstr("rank 1 does not see the GPU of rank 0"));
  EXPECT_THAT([&] { return node.choose(v1::LAUNCH_INLINE); },
              ThrowsMessage<Error>(HasSubstr("use daemon launch")));
}

TEST(LaunchChoice, AllRanksPlanForTheTightestGpu) {
  Node node("aab");
  node.joins[2].mutable_device()->set_sm_count(60);
  const LaunchChoice choice = node.choose();
  EXPECT_EQ(choice.launch, v1::LAUNCH_DAEMON);
  EXPECT_EQ(choice.share.sm_count, 60);
  EXPECT_EQ(choice.share.ranks_per_gpu, 2);
}

TEST(LaunchChoice, UnusableGpusAreRefused) {
  Node old("ab");
  old.devices[1].set_compute_capability(75);
  EXPECT_THAT([&] { return old.choose(); }, ThrowsMessage<Error>(HasSubstr("b is sm_75")));
}

}  // namespace
}  // namespace commd::daemon
