#pragma once

#include <variant>

#include "kernels/core/cuda_launch.h"
#include "kernels/relay/combine.h"
#include "kernels/relay/dispatch.h"
#include "kernels/relay/rows.h"

namespace commd::relay {

using Job = std::variant<SumParts, CollectParts, ReadIds, NumberOwnTokens, FindLargest, Pack,
                         FetchChoices, NumberArrivals, PlaceRuns, Unpack, MarkUnused, ReadOwnIds,
                         FindTerms, NumberParts, SumTerms, SumIslands>;

void run_on_host(const Job& job);

// On the current context.
void load_jobs();
void launch_job(const Job& job, gpu::Stream stream);

}  // namespace commd::relay
