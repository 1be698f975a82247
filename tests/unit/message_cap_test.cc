#include "daemon/server/message_cap.h"

#include <gmock/gmock.h>

#include <random>
#include <vector>

namespace commd::daemon {
namespace {

using Bytes = std::vector<std::uint8_t>;

void append_number(Bytes& bytes, std::uint32_t number, int width) {
  while (width-- > 0) bytes.push_back(static_cast<std::uint8_t>(number >> (8 * width)));
}

Bytes message_of(std::uint32_t claimed_bytes, std::size_t body_bytes, std::uint8_t flag = 0) {
  Bytes message{flag};
  append_number(message, claimed_bytes, 4);
  message.insert(message.end(), body_bytes, 0xFF);
  return message;
}

/// The preface, and then the streams' bytes in turns, cut into frames of which some are padded.
Bytes connection_of(const std::vector<Bytes>& streams, unsigned seed) {
  std::mt19937 random(seed);
  Bytes bytes(24, 0xFF);
  const auto begin_frame = [&](std::size_t length, int type, int flags, std::size_t stream) {
    append_number(bytes, length, 3);
    append_number(bytes, type << 8 | flags, 2);
    append_number(bytes, 2 * stream + 1, 4);
  };
  std::vector<std::span<const std::uint8_t>> rests(streams.begin(), streams.end());
  while (std::ranges::any_of(rests, [](auto rest) { return !rest.empty(); })) {
    const std::size_t stream = random() % rests.size();
    const std::size_t length =
        std::min<std::size_t>(random() % 2 == 0 ? random() % 4 : 9000, rests[stream].size());
    const std::size_t padding = random() % 3;
    begin_frame(length + padding, 0, padding > 0 ? 8 : 0, stream);
    if (padding > 0) bytes.push_back(padding - 1);
    bytes.insert(bytes.end(), rests[stream].data(), rests[stream].data() + length);
    if (padding > 1) bytes.push_back(0xFF);
    rests[stream] = rests[stream].subspan(length);
    begin_frame(8, 6, 0, 0);  // A ping.
    bytes.insert(bytes.end(), 8, 0xFF);
  }
  return bytes;
}

Bytes filtered(Bytes bytes, unsigned seed) {
  std::mt19937 random(seed);
  MessageCap cap;
  for (std::span rest(bytes); !rest.empty();) {
    const std::size_t count = std::min<std::size_t>(1 + random() % 20, rest.size());
    EXPECT_TRUE(cap.filter(rest.first(count)));
    rest = rest.subspan(count);
  }
  return bytes;
}

Bytes joined(std::initializer_list<Bytes> messages) {
  Bytes bytes;
  for (const Bytes& message : messages) bytes.insert(bytes.end(), message.begin(), message.end());
  return bytes;
}

TEST(MessageCap, ChangesOnlyThePrefixesOfLargeOrCompressedMessagesHoweverTheyAreCut) {
  const Bytes fine = joined({message_of(0, 0), message_of(65536, 65536), message_of(3, 3)});
  for (unsigned seed = 0; seed < 50; ++seed) {
    const Bytes sent = connection_of(
        {fine, joined({message_of(1, 1), message_of(0x20000, 99)}), message_of(0xFF000000, 7, 1)},
        seed);
    const Bytes passed = connection_of(
        {fine, joined({message_of(1, 1), message_of(0x1FFFF, 99)}), message_of(0x1FFFF, 7)}, seed);
    ASSERT_TRUE(filtered(sent, seed) == passed) << "seed " << seed;
  }
}

TEST(MessageCap, GivesUpOnAClientThatLeavesMessagesOpenWithoutEnd) {
  Bytes bytes = connection_of(std::vector(2000, message_of(9, 1)), 0);
  EXPECT_FALSE(MessageCap().filter(bytes));
}

}  // namespace
}  // namespace commd::daemon
