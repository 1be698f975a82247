// From each expert's replicas to the tables that dispatches and routers read.
#pragma once

#include <cstdint>
#include <vector>

#include "client/ops/moe_operands.h"
#include "kernels/core/status_page.h"

namespace commd::client {

struct FilledTable {
  std::byte* data;
  std::vector<std::int32_t> values;
};

/// Throws kInvalidArgument unless every replica is one of the `members`' experts, and all fit.
std::vector<FilledTable> fill_tables(const MoeContext& context, RankSet members,
                                     const ExpertTables& tables, const ReplicaLists& replicas);

}  // namespace commd::client
