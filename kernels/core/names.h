// Operations and ranks, as messages name them.
#pragma once

#include "kernels/base/text.h"
#include "kernels/core/status_page.h"

namespace commd {

template <>
inline constexpr auto kEnumNames<OpKind> =
    name_list("all_reduce", "all_reduce_rmsnorm", "barrier", "all_reduce_sandwich", "all_gather",
              "all_gather_sandwich", "reduce_scatter", "dispatch", "combine", "count_rows",
              "balance", "prefetch", "moe_barrier", "count_tokens");

/// "rank 3" or "ranks 1, 3", with each one's pid if `status` is given.
std::string name_ranks(RankSet ranks, const StatusPage* status = nullptr);
/// For the ranks of a node, which start at `first_rank`.
std::string name_ranks(RankSet ranks, int first_rank, const StatusPage* status = nullptr);

}  // namespace commd
