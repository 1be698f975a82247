// A rank's part in the coming and going of an elastic buffer's members.
#include <numeric>

#include "client/api/rank.h"
#include "client/ops/operands.h"
#include "kernels/base/fail.h"

namespace commd::client {
namespace {

std::vector<int> list_of(RankSet ranks, int world_size) {
  std::vector<int> list;
  for (int rank = 0; rank < world_size; ++rank) {
    if (includes(ranks, rank)) list.push_back(rank);
  }
  return list;
}

}  // namespace

Members Rank::members() const {
  if (memory().relay) {
    Members all{0, std::vector<int>(memory().world_size), {}};
    std::iota(all.ranks.begin(), all.ranks.end(), 0);
    return all;
  }
  const RankMask rank_mask = memory().status().rank_mask();
  const int world_size = memory().group.world_size;
  return {rank_mask.version(), list_of(~rank_mask.masked_ranks(), world_size),
          list_of(load_sys(memory().page.host().waiting), world_size)};
}

/// Makes a request that takes `ranks` out. Their going is no news to the caller; and if this rank
/// is among them, it may be cut off before it hears the answer.
template <class Request>
void Rank::let_go(std::span<const int> ranks, Request request) {
  RankSet going = 0;
  for (const int rank : ranks) going |= rank >= 0 && rank < kMaxRanks ? only(rank) : 0;
  const auto is_out = [&] { return memory().status().has_masked(memory().group.rank); };
  if (is_out()) check();
  mask_watch_.expect(going);
  try {
    request();
  } catch (...) {
    if (is_out() && mask_watch_.has_asked_to_leave()) return;
    mask_watch_.expect(0);
    throw;
  }
  if (!is_out()) mask_watch_.expect(0);
}

void Rank::change_members(std::span<const int> add, std::span<const int> remove,
                          std::optional<double> timeout_s) {
  const std::uint64_t timeout_ns =
      timeout_s ? to_nanoseconds("timeout", *timeout_s) : attachment_.settings.join_timeout_ns;
  const Lock lock = lock_launches();
  finish_own_work("change its members");
  let_go(remove, [&] { request_members(requester(timeout_ns), add, remove); });
}

void Rank::mask(std::span<const int> ranks) {
  let_go(ranks, [&] { request_mask(requester(), ranks); });
}

void Rank::read_mask(const Tensor& masked, void* stream) {
  std::byte* data = inspect([&](const MoeContext& context) {
    if (memory().relay) fail_invalid("a buffer that NCCL relays masks no rank, and has no mask");
    return checked_data("out", masked, context.device, {DType::kInt32}, 1, context.world_size);
  });
  launcher().read_mask(reinterpret_cast<std::int32_t*>(data), stream);
}

void Rank::replace_tables(const ExpertTables& tables, const ReplicaLists& replicas, void* stream) {
  check();
  const std::vector<FilledTable> filled = inspect([&](const MoeContext& context) {
    if (launcher().is_capturing(stream))
      fail(ErrorCode::kConflict, "tables cannot be replaced during graph capture");
    return fill_tables(context, ~memory().status().rank_mask().masked_ranks(), tables, replicas);
  });
  for (const FilledTable& table : filled) launcher().write(table.data, table.values, stream);
}

}  // namespace commd::client
