#pragma once

#include "kernels/all_reduce/algorithms.cuh"
#include "kernels/all_reduce/epilogues.cuh"
#include "kernels/core/ring.cuh"

namespace commd::gpu {

#define COMMD_ALL_REDUCE_KERNEL __global__ void __launch_bounds__(kThreadsPerSm, 1)

/// For calls so small that each thread has one tile. Latency is all that counts, so every load
/// flies before the ticket, and the calls are compared while the last stores drain. An extra block,
/// with no row, greets the peers and watches for trouble.
template <class Method, class Share, template <class> class Epilogue>
COMMD_ALL_REDUCE_KERNEL all_reduce_one_tile(const __grid_constant__ AllReduceArgs args) {
  const Share share(args.plan);
  const Plan& plan = args.plan;
  const Row row = share.row(0);
  const bool has_row = share.has_row(0);
  take_turn(args.round);
  typename Share::Tile input{};
  Epilogue<Share> epilogue(args, share);
  if (has_row) {
    input = share.load(args.op.input, row.index, share.first_tile());
    if constexpr (Method::kTrips == 1) epilogue.load_early();
  }

  Round round(args.round);
  if (round.ok() && has_row) {
    Method::send_row(args, round, share, row, input);
    if constexpr (Method::kTrips == 2) {
      Method::reduce(args, round, share, row, static_cast<int>(threadIdx.x), plan.threads);
      epilogue.load_early();  // Any sooner, and there would be no registers for it.
    }
    epilogue(round, row.index, [&](int tile) {
      const auto sum = Method::receive(plan, round, share, row, tile, [&] { return input; });
      round.release_dependents();
      return sum;
    });
  } else if (round.ok() && blockIdx.y == 0) {
    round.greet_peers();
  }
  round.meet_peers();
  if (!round.sync()) epilogue.poison();
  round.leave();
}

/// Step s sends the team's row s, and finishes the one that it sent Method::kTrips steps before.
template <class Method, class Share, class Epilogue>
__device__ __forceinline__ void stream_rows(const AllReduceArgs& args, Round& round,
                                            const Share& share, Epilogue& epilogue,
                                            typename Share::Tile input) {
  const int steps = share.turns() + Method::kTrips;
  const auto load_input = [&](int turn) {
    return share.has_row(turn)
               ? share.load(args.op.input, share.row(turn).index, share.first_tile())
               : typename Share::Tile{};
  };
  // One-shot has little else to do, and so starts each load a step early.
  constexpr bool kLoadsAhead = Method::kTrips == 1;
  for (int step = 0; step < steps; ++step) {
    if (!kLoadsAhead && step > 0) input = load_input(step);
    if (share.has_row(step)) Method::send_row(args, round, share, share.row(step), input);
    if (!share.has_row(step - Method::kTrips)) {
      if (kLoadsAhead) input = load_input(step + 1);
      if (step == 0) round.meet_peers();
      if (!round.sync()) return;
      continue;
    }
    const Row row = share.row(step - Method::kTrips);
    const bool ok = epilogue(round, row.index, [&](int tile) {
      const auto sum = Method::receive(args.plan, round, share, row, tile,
                                       [&] { return share.load(args.op.input, row.index, tile); });
      if (kLoadsAhead) input = load_input(share.is_last(tile) ? step + 1 : steps);
      return sum;
    });
    if (!ok) return;
    if (step == Method::kTrips) round.release_dependents();
  }
}

/// Beside stream_rows(), step s sums the rank's segment of row s - 1.
template <class Method, class Share>
__device__ __forceinline__ void stream_sums(const AllReduceArgs& args, Round& round,
                                            const Share& share) {
  const int thread = static_cast<int>(threadIdx.x) - args.plan.threads;
  const int last_turn = share.turns();
  for (int turn = -1; turn <= last_turn; ++turn) {
    if (share.has_row(turn))
      Method::reduce(args, round, share, share.row(turn), thread, args.plan.summing_threads);
    if (!round.sync()) return;
  }
}

/// For any call, an empty one too. Each block works through its rows in steps, with one barrier a
/// step. Whatever a step reads was sent a step earlier, so in the steady state it never waits.
template <class Method, class Share, template <class> class Epilogue>
COMMD_ALL_REDUCE_KERNEL all_reduce_streaming(const __grid_constant__ AllReduceArgs args) {
  const Plan& plan = args.plan;
  const Share share(plan);
  const bool is_helper = threadIdx.x >= plan.threads;
  take_turn(args.round);
  typename Share::Tile input{};
  if (!is_helper && share.has_row(0)) {
    input = share.load(args.op.input, share.first_row(), share.first_tile());
  }
  Epilogue<Share> epilogue(args, share);

  Round round(args.round);
  if (round.ok() && !is_helper) {
    if (Round::block() == 0) round.greet_peers();
    stream_rows<Method>(args, round, share, epilogue, input);
  } else if (round.ok() && threadIdx.x >= plan.threads + plan.summing_threads) {
    pace_ring(round, share.turns() + Method::kTrips, share.turns() > kRingTurns);
  } else if constexpr (Method::kTrips == 2) {
    if (round.ok()) stream_sums<Method>(args, round, share);
  }
  if (!round.ok() && !is_helper) epilogue.poison();
  round.leave();
}

}  // namespace commd::gpu
