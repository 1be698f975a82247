#include "daemon/group/progress.h"

#include <algorithm>

#include "daemon/executor/polling.h"
#include "kernels/core/fault_report.h"

namespace commd::daemon {
namespace {

/// Oldest first. A worker can write anything here.
std::vector<OpHistory::Entry> read_history(const OpHistory& history) {
  std::vector<OpHistory::Entry> entries;
  for (const OpHistory::Entry& shared : history.entries) {
    const OpHistory::Entry entry{
        load_sys(shared.operation),
        {load_sys(shared.signature.shape), load_sys(shared.signature.call)},
        load_sys(shared.begin_ns),
        load_sys(shared.end_ns)};
    if (entry.operation != 0) entries.push_back(entry);
  }
  std::ranges::sort(entries, {}, &OpHistory::Entry::operation);
  return entries;
}

bool succeeded(const OpHistory::Entry& entry) {
  return entry.end_ns != 0 && entry.end_ns >= entry.begin_ns;
}

}  // namespace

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
    if (rank.timed != rank.operation) time_operations(index);
  }
}

void Progress::time_operations(int index) {
  Rank& rank = ranks_[index];
  for (const OpHistory::Entry& entry : read_history(page_.gates[index].history)) {
    if (entry.operation <= rank.timed || !succeeded(entry)) continue;
    rank.timed = entry.operation;
    const double seconds = static_cast<double>(entry.end_ns - entry.begin_ns) / 1e9;
    ++latencies_.counts.at(std::ranges::lower_bound(Latencies::kBoundsS, seconds) -
                           Latencies::kBoundsS.begin());
    latencies_.sum_s += seconds;
  }
  if (!rank.inside) rank.timed = rank.operation;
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

void Progress::add_trails(v1::Dump& dump) const {
  for (int index = 0; index < std::ssize(ranks_); ++index) {
    v1::Dump::Trail& trail = *dump.add_trails();
    trail.set_rank(index);
    for (const OpHistory::Entry& entry : read_history(page_.gates[index].history)) {
      v1::Dump::Operation& operation = *trail.add_operations();
      operation.set_number(entry.operation);
      operation.set_call(describe_call(entry.signature));
      if (succeeded(entry)) operation.set_duration_ns(entry.end_ns - entry.begin_ns);
    }
  }
}

}  // namespace commd::daemon
