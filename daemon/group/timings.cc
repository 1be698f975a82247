#include "daemon/group/timings.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "kernels/core/fault_report.h"

namespace commd::daemon {
namespace {

using Entry = OpHistory::Entry;

constexpr std::uint64_t kNever = std::numeric_limits<std::uint64_t>::max();

/// Empty if the history does not have it. A worker can write anything here.
std::optional<Entry> read_entry(const Gate& gate, std::uint64_t operation) {
  const Entry& shared = gate.history.entries[operation % OpHistory::kLength];
  const Entry entry{load_sys(shared.operation),
                    {load_sys(shared.signature.shape), load_sys(shared.signature.call)},
                    load_sys(shared.begin_ns),
                    load_sys(shared.end_ns)};
  // Again, since a later operation may have taken the entry meanwhile.
  if (entry.operation != operation || load_sys(shared.operation) != operation) return std::nullopt;
  return entry;
}

bool has_succeeded(const std::optional<Entry>& entry) {
  return entry && entry->end_ns != 0 && entry->end_ns >= entry->begin_ns;
}

std::uint64_t count_begun(const Gate& gate) { return GateState{load_sys(gate.state)}.begun(); }

/// The first of the `most` operations that end with `last`.
std::uint64_t first_of(std::uint64_t last, std::uint64_t most) {
  return last < most ? 1 : last - most + 1;
}

/// One operation, on those of some ranks where it has succeeded.
struct Comparison {
  RankSet ranks = 0;
  std::array<Entry, kMaxRanks> entries{};
  int last_rank = 0;
  std::uint64_t least_ns = kNever;  ///< Its duration there.
  std::uint64_t next_least_ns = kNever;

  Comparison(const SharedPage& page, std::uint64_t operation, RankSet wanted) {
    for (int rank = 0; rank < kMaxRanks; ++rank) {
      const auto entry =
          includes(wanted, rank) ? read_entry(page.gates[rank], operation) : std::nullopt;
      if (!entry || !has_succeeded(entry)) continue;
      ranks |= only(rank);
      entries.at(rank) = *entry;
      const std::uint64_t took_ns = duration_ns(rank);
      next_least_ns = std::min(next_least_ns, std::max(took_ns, least_ns));
      if (took_ns < least_ns) last_rank = rank;
      least_ns = std::min(least_ns, took_ns);
    }
  }

  [[nodiscard]] std::uint64_t duration_ns(int rank) const {
    return entries.at(rank).end_ns - entries.at(rank).begin_ns;
  }
};

}  // namespace

void Timings::look(RankSet members) {
  std::uint64_t finished = kNever;
  for (int rank = 0; rank < world_size_; ++rank) {
    if (!includes(members, rank)) continue;
    const std::uint64_t begun = count_begun(page_.gates[rank]);
    const bool is_done =
        begun == 0 || begun == counted_ || has_succeeded(read_entry(page_.gates[rank], begun));
    finished = std::min(finished, is_done ? begun : begun - 1);
  }
  if (finished == kNever) return;
  if (finished < counted_) counted_ = 0;
  for (std::uint64_t operation = std::max(counted_ + 1, first_of(finished, OpHistory::kLength));
       operation <= finished; ++operation)
    count(operation, members);
  counted_ = finished;
}

void Timings::count(std::uint64_t operation, RankSet members) {
  const Comparison all(page_, operation, members);
  if (all.ranks != members) return;
  for (int rank = 0; rank < world_size_; ++rank) {
    if (includes(members, rank) && all.entries.at(rank).begin_ns < counted_until_ns_.at(rank))
      return;
  }
  for (int rank = 0; rank < world_size_; ++rank) {
    if (!includes(members, rank)) continue;
    counted_until_ns_.at(rank) = all.entries.at(rank).end_ns;
    const double seconds = static_cast<double>(all.duration_ns(rank)) / 1e9;
    ++latencies_.counts.at(std::ranges::lower_bound(Latencies::kBoundsS, seconds) -
                           Latencies::kBoundsS.begin());
    latencies_.sum_s += seconds;
  }
  if (all.next_least_ns != kNever) delays_ns_.at(all.last_rank) += all.next_least_ns - all.least_ns;
}

void Timings::restart(RankSet replaced) {
  counted_ = 0;
  for (int rank = 0; rank < world_size_; ++rank) {
    if (includes(replaced, rank)) counted_until_ns_.at(rank) = 0;
  }
}

void Timings::add_trails(v1::Dump& dump, RankSet ranks, int first_rank, int most) const {
  for (int rank = 0; rank < world_size_; ++rank) {
    v1::Dump::Trail& trail = *dump.add_trails();
    trail.set_rank(first_rank + rank);
    if (!includes(ranks, rank)) continue;
    std::uint64_t last = 0;
    for (const Entry& entry : page_.gates[rank].history.entries)
      last = std::max(last, load_sys(entry.operation));
    for (std::uint64_t number = first_of(last, most); number - 1 < last; ++number) {
      const std::optional<Entry> entry = read_entry(page_.gates[rank], number);
      if (!entry) continue;
      v1::Dump::Operation& operation = *trail.add_operations();
      operation.set_number(number);
      operation.set_call(describe_call(entry->signature));
      operation.set_begin_ns(entry->begin_ns);
      const Comparison all(page_, number, ranks);
      if (!includes(all.ranks, rank)) continue;
      operation.set_duration_ns(all.duration_ns(rank));
      operation.set_wait_ns(all.duration_ns(rank) - all.least_ns);
      operation.set_last_rank(first_rank + all.last_rank);
    }
  }
}

}  // namespace commd::daemon
