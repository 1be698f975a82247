#include "proto/ipc/fd_passing.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <thread>

#include "commd/error.h"
#include "daemon/auth/tokens.h"
#include "proto/platform/platform.h"

namespace commd {
namespace {

class Transfers : public ::testing::Test {
 protected:
  void SetUp() override {
    std::array<int, 2> fds{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds.data()), 0);
    sender = UniqueFd(fds[0]);
    receiver = UniqueFd(fds[1]);
  }

  UniqueFd sender;
  UniqueFd receiver;
  TransferReader reader;
  const std::string token = std::string(kTokenBytes, 't');
};

TEST_F(Transfers, CarryMoreDescriptorsThanOnePacketHolds) {
  const UniqueFd file = host_platform().allocate(0, 4096);
  EXPECT_FALSE(reader.read_packet(receiver.get()));
  send_transfer(sender.get(), token, std::vector(kFdsPerPacket + 3, file.get()));
  while (!reader.is_complete()) ASSERT_TRUE(reader.read_packet(receiver.get()));
  EXPECT_EQ(reader.token(), token);
  ASSERT_EQ(reader.fds().size(), kFdsPerPacket + 3);
  EXPECT_EQ(lseek(reader.fds().back().get(), 0, SEEK_END), 4096);
}

TEST_F(Transfers, ThatAreMalformedOrCutOffAreRefused) {
  using namespace std::string_literals;
  for (const std::string& packet : {"\0short"s, "\0"s + token + "x", "\2" + token, "\1" + token}) {
    ASSERT_GT(send(sender.get(), packet.data(), packet.size(), 0), 0);
    EXPECT_THROW(TransferReader().read_packet(receiver.get()), Error);
  }
  sender = {};
  EXPECT_THROW(reader.read_packet(receiver.get()), Error);
}

TEST(Tokens, WorkOnceForOneUserAndNotForLong) {
  daemon::Tokens tokens(std::chrono::milliseconds(300));
  const auto token = tokens.issue({.uid = 7, .fds = {3}});
  const auto old = tokens.issue({.uid = 7});
  const std::string withdrawn = *tokens.issue({.uid = 7});
  EXPECT_NE(*token, *old);
  EXPECT_EQ(tokens.redeem(withdrawn, 7), nullptr);
  EXPECT_EQ(tokens.redeem(*token, 8), nullptr);
  EXPECT_THAT(tokens.redeem(*token, 7),
              ::testing::Pointee(::testing::Field(&daemon::Claim::fds, std::vector{3})));
  EXPECT_EQ(tokens.redeem(*token, 7), nullptr);
  std::this_thread::sleep_for(std::chrono::milliseconds(310));
  EXPECT_EQ(tokens.redeem(*old, 7), nullptr);
}

TEST(ForeignMemory, MustBeSealedAndOfTheStatedSize) {
  const UniqueFd sealed = host_platform().allocate(0, 8192);
  const UniqueFd shrinkable(memfd_create("test", 0));
  ASSERT_EQ(ftruncate(shrinkable.get(), 8192), 0);
  const UniqueFd device(open("/dev/zero", O_RDWR));
  EXPECT_NO_THROW(host_platform().check_foreign(sealed.get(), 8192));
  EXPECT_THROW(host_platform().check_foreign(sealed.get(), 16384), Error);
  EXPECT_THROW(host_platform().check_foreign(shrinkable.get(), 8192), Error);
  EXPECT_THROW(host_platform().check_foreign(device.get(), 8192), Error);
}

}  // namespace
}  // namespace commd
