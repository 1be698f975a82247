#include "client/ops/moe_tables.h"

#include "client/ops/operands.h"
#include "kernels/base/fail.h"

namespace commd::client {
namespace {

void require_replicas(const MoeContext& context, RankSet members, int expert,
                      const std::vector<int>& places) {
  const ExpertRanges ranges(context.shape.num_experts, context.world_size);
  if (places.empty()) fail_invalid("expert {} has no replica; give -1 to drop its tokens", expert);
  for (const int place : places) {
    if (place == ExpertIds::kNone && places.size() == 1) continue;
    if (place < 0 || place >= context.shape.num_experts) {
      fail_invalid("the table puts expert {} at {}, but the buffer's experts are 0 to {}", expert,
                   place, context.shape.num_experts - 1);
    }
    if (context.shape.elastic && !includes(members, ranges.owner(place))) {
      fail_invalid("the table puts expert {} at {}, which is missing: rank {} is not a member",
                   expert, place, ranges.owner(place));
    }
  }
}

}  // namespace

std::vector<FilledTable> fill_tables(const MoeContext& context, RankSet members,
                                     const ExpertTables& tables, const ReplicaLists& replicas) {
  const int experts = checked_size("the number of experts", std::ssize(replicas), 1, kMaxExperts);
  if (tables.replicas.has_value() != tables.replica_counts.has_value())
    fail_invalid("replicas and replica_counts come together");
  std::vector<std::int32_t> placement;
  std::vector<std::int32_t> counts;
  std::vector<std::int32_t> all;
  const int width = tables.replicas
                        ? checked_size("the most replicas", tables.replicas->hidden, 1, kMaxExperts)
                        : 0;
  for (int expert = 0; const std::vector<int>& places : replicas) {
    require_replicas(context, members, expert, places);
    if (tables.replicas && std::ssize(places) > width) {
      fail_invalid("expert {} has {} replicas, and the table has room for {}", expert,
                   places.size(), width);
    }
    placement.push_back(places[(context.rank + expert) % places.size()]);
    counts.push_back(static_cast<std::int32_t>(places.size()));
    all.insert(all.end(), places.begin(), places.end());
    all.resize(static_cast<std::size_t>(++expert) * width, ExpertIds::kNone);
  }

  std::vector<FilledTable> filled;
  const auto add = [&](const char* name, const std::optional<Tensor>& table, int rows, int columns,
                       std::vector<std::int32_t>& values) {
    if (table) {
      filled.push_back({checked_data(name, *table, context.device, {DType::kInt32}, rows, columns),
                        std::move(values)});
    }
  };
  add("placement", tables.placement, 1, experts, placement);
  add("replicas", tables.replicas, experts, width, all);
  add("replica_counts", tables.replica_counts, 1, experts, counts);
  return filled;
}

}  // namespace commd::client
