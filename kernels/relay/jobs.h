#pragma once

#include <variant>

#include "kernels/core/cuda_launch.h"
#include "kernels/relay/combine.h"
#include "kernels/relay/dispatch.h"
#include "kernels/relay/rows.h"

namespace commd::relay {

/// Ends the wait of a worker's kernel.
struct Complete {
  static constexpr bool kPerThread = true;
  Gate* gate;
  std::uint64_t operation;

  [[nodiscard]] static std::int64_t items() { return 1; }

  template <class ThreadGroup>
  COMMD_JOB_CODE void operator()(ThreadGroup /*thread group*/, std::int64_t /*item*/) const {
    store_sys(gate->completed, operation * GateState::kOperation);
  }
};

using Job = std::variant<Complete, SumParts, CollectParts, ReadIds, NumberOwnTokens, FindLargest,
                         Pack, FetchChoices, NumberArrivals, PlaceRuns, Unpack, MarkUnused,
                         ReadOwnIds, FindTerms, NumberParts, SumTerms, SumIslands>;

void run_on_host(const Job& job);

// On the current context.
void load_jobs();
void launch_job(const Job& job, gpu::Stream stream);

}  // namespace commd::relay
