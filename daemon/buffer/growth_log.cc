#include "daemon/buffer/growth_log.h"

#include "kernels/base/text.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

std::uint64_t digest_of(Change change) {
  change.sizes.clear_grow_only();
  return digest(change.label()) | 1;
}

}  // namespace

void note_growth(const WorkerGroup& group, const Change& change) {
  const v1::ChangeOptions::Participant& participant = change.options.participant();
  GrowthLog& log = group.page().growths[participant.rank()];
  const std::uint32_t count = load_sys(log.count);
  GrowthLog::Entry& entry = log.entries[count % GrowthLog::kLength];
  store_sys(entry.request, digest_of(change));
  store_sys(entry.calls, participant.calls());
  store_sys(log.count, count + 1);
}

Precedent find_precedent(const WorkerGroup& group, const Change& change, RankSet peers) {
  if (change.kind != Change::kResize || is_relayed(group.membership.spec()))
    return Precedent::kNone;
  const v1::ChangeOptions::Participant& participant = change.options.participant();
  const std::uint64_t request = digest_of(change);
  // The ranks of a failed buffer have no common count of calls.
  const bool in_step = !group.has_failed();
  const auto count_alike = [&](int rank) {
    return std::ranges::count_if(group.page().growths[rank].entries, [&](const auto& entry) {
      return load_sys(entry.request) == request &&
             (!in_step || load_sys(entry.calls) == participant.calls());
    });
  };
  Precedent precedent = Precedent::kNone;
  for (int peer = 0; peer < group.world_size(); ++peer) {
    if (!includes(peers, peer) || peer == participant.rank()) continue;
    if (in_step && count_alike(peer) > count_alike(participant.rank())) return Precedent::kCertain;
    const GrowthLog& log = group.page().growths[peer];
    const std::uint32_t count = load_sys(log.count);
    const bool may_be_lost =
        count > GrowthLog::kLength &&
        load_sys(log.entries[count % GrowthLog::kLength].calls) >= participant.calls();
    // Ranks that have made the same requests judge the next alike.
    const GrowthLog& own = group.page().growths[participant.rank()];
    const auto request_of = [](const auto& entry) { return load_sys(entry.request); };
    if (count == load_sys(own.count) &&
        std::ranges::equal(log.entries, own.entries, {}, request_of, request_of))
      continue;
    if (count_alike(peer) > 0 || may_be_lost) precedent = Precedent::kPossible;
  }
  return precedent;
}

void forget_growths(const WorkerGroup& group) {
  for (GrowthLog& log : group.page().growths) {
    store_sys(log.count, 0U);
    for (GrowthLog::Entry& entry : log.entries) store_sys(entry.request, std::uint64_t{0});
  }
}

}  // namespace commd::daemon
