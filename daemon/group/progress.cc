#include "daemon/group/progress.h"

#include <algorithm>

#include "daemon/executor/polling.h"

namespace commd::daemon {

void Progress::look() {
  const Clock::time_point now = Clock::now();
  for (int index = 0; index < std::ssize(ranks_); ++index) {
    const Gate& gate = page_.gates[index];
    Rank& rank = ranks_[index];
    const GateState gate_state{load_sys(gate.state)};
    // The worker cannot always refresh its copy of the gate while a kernel waits.
    const std::uint64_t long_wait = load_sys(page_.status.ranks[index].late) >> 16;
    const std::uint64_t operation = std::max(gate_state.begun(), long_wait);
    rank.inside = gate_state.entries() != load_sys(gate.exits) || long_wait > gate_state.begun();
    rank.input_bytes = load_sys(gate.history.input_bytes);
    // A count that falls is a reset, not traffic.
    if (operation > rank.operation) rank.moved = now;
    rank.operation = operation;
  }
}

RankSet Progress::late(RankSet members) const {
  constexpr std::chrono::seconds kLongWait{1};
  std::uint64_t awaited = 0;
  for (int index = 0; const Rank& rank : ranks_) {
    if (includes(members, index++) && rank.inside && Clock::now() - rank.moved >= kLongWait)
      awaited = std::max(awaited, rank.operation);
  }
  RankSet late = 0;
  for (int index = 0; index < std::ssize(ranks_); ++index) {
    if (ranks_[index].operation < awaited) late |= only(index);
  }
  return late & members;
}

bool Progress::is_moving() const {
  constexpr std::chrono::milliseconds kLull{250};
  const Clock::time_point since = Clock::now() - kLull;
  return std::ranges::any_of(ranks_, [&](const Rank& rank) { return rank.moved > since; });
}

}  // namespace commd::daemon
