// Operations and ranks, as messages name them.
#pragma once

#include "kernels/base/text.h"
#include "kernels/core/status_page.h"

namespace commd {

std::string_view name_of(OpKind kind);

/// "rank 3" or "ranks 1, 3", with each one's pid if `status` is given.
std::string name_ranks(RankSet ranks, const StatusPage* status = nullptr);
/// For the ranks of a node, which start at `first_rank`.
std::string name_ranks(RankSet ranks, int first_rank, const StatusPage* status = nullptr);

}  // namespace commd
