#include "daemon/relay/launch_order.h"

#include <gmock/gmock.h>

#include <array>
#include <deque>
#include <random>

namespace commd::daemon {
namespace {

/// Daemons on which a span's turn ends only when all have begun it, and holds up all others.
class Daemons {
 public:
  void add_span(const std::vector<int>& nodes) {
    std::deque<End>& span = buffers_.emplace_back();
    for (const int node : nodes) span.emplace_back(orders_.at(node), node, buffers_.size());
    turns.push_back(0);
  }

  /// One daemon looks at one span. False if it took a turn while it was in another.
  bool step(std::mt19937& random) {
    const std::size_t index = random() % buffers_.size();
    std::deque<End>& span = buffers_[index];
    End& end = span[random() % span.size()];
    if (!end.in_turn && end.seat.try_turn(turns[index] == 0 || random() % 4 == 0)) {
      if (std::exchange(busy_.at(end.node), true)) return false;
      end.in_turn = true;
      end.said = {end.seat.propose(), turns[index] == 0 ? 0 : end.seat.newcomer()};
    }
    if (!std::ranges::all_of(span, &End::in_turn)) return true;
    for (End& listener : span) {
      for (const End& speaker : span) listener.seat.hear(speaker.said.first, speaker.said.second);
      listener.seat.end_turn();
      listener.in_turn = busy_.at(listener.node) = false;
    }
    ++turns[index];
    return true;
  }

  std::vector<int> turns;

 private:
  struct End {
    End(LaunchOrder& order, int node, std::uint64_t id) : seat(order, id), node(node) {}
    LaunchOrder::Seat seat;
    int node;
    bool in_turn = false;
    std::pair<std::uint64_t, std::uint64_t> said;
  };

  std::array<LaunchOrder, 4> orders_;
  std::array<bool, 4> busy_{};
  std::deque<std::deque<End>> buffers_;
};

TEST(LaunchOrders, LetEverySpanGoOnWhileNewOnesComeUnderTraffic) {
  const std::vector<std::vector<int>> spans{{0, 1}, {2, 3}, {0, 1, 2, 3}, {0, 1}, {0, 1, 2, 3}};
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Daemons daemons;
    for (const std::vector<int>& nodes : spans) {
      daemons.add_span(nodes);
      const std::vector<int> before = daemons.turns;
      for (int step = 0; step < 2000; ++step) ASSERT_TRUE(daemons.step(random)) << seed;
      ASSERT_THAT(daemons.turns, ::testing::Pointwise(::testing::Gt(), before)) << seed;
    }
  }
}

}  // namespace
}  // namespace commd::daemon
