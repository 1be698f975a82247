#pragma once

#include "kernels/all_reduce/algorithms.cuh"
#include "kernels/all_reduce/siblings.cuh"
#include "kernels/core/ring.cuh"

namespace commd::gpu {

#define COMMD_ALL_REDUCE_KERNEL __global__ void __launch_bounds__(kThreadsPerSm, 1)

/// For calls so small that each thread has one tile. Latency is all that counts, so every load
/// flies before the ticket, and the calls are compared while the last stores drain. An extra block,
/// with no row, greets the peers and watches for trouble. `call` is `args`, but for its operands.
template <class Method, class Share, template <class> class Prologue,
          template <class> class Epilogue>
__device__ __forceinline__ Round run_one_tile(const AllReduceArgs& args, const AllReduceArgs& call,
                                              Stay stay) {
  const Share share(args.plan);
  const Plan& plan = args.plan;
  const Row row = share.row(0);
  const bool has_row = share.has_row(0);
  // At any other time, there would be no registers for the epilogue's loads.
  constexpr bool kLoadsAtOnce = Method::kTrips == 1 && Prologue<Share>::kIsLight;
  const Prologue<Share> prologue(call, share);
  typename Prologue<Share>::Started started{};
  Epilogue<Share> epilogue(call, share);
  if (has_row) {
    started = prologue.start(row.index, share.first_tile());
    if constexpr (kLoadsAtOnce) epilogue.load_early();
  }

  Round round(args.round, Half::kWhole, stay);
  if (round.ok() && has_row) {
    const auto input = Method::send_row(plan, round, share, prologue, row, started);
    if constexpr (Method::kTrips == 2) {
      // Each wait is for what other lanes do before it, so no lane may start one ahead of them.
      __syncwarp();
      Method::template reduce<typename Share::Format>(plan, round, prologue, row,
                                                      static_cast<int>(threadIdx.x), plan.threads);
      __syncwarp();
    }
    if constexpr (!kLoadsAtOnce) epilogue.load_early();
    if constexpr (Epilogue<Share>::kIsBrief) round.glance_while_waiting();
    epilogue(round, row.index, [&](int tile) {
      const auto sum = Method::receive(plan, round, share, row, tile, [&] { return input; });
      round.release_dependents();
      if constexpr (!Epilogue<Share>::kIsBrief) round.glance_at_peers();
      return sum;
    });
  } else if (round.ok() && blockIdx.y == 0) {
    round.greet_peers();
    epilogue.pad(static_cast<int>(threadIdx.x), plan.threads);
  }
  round.meet_peers();
  if (!round.sync() && has_row) epilogue.poison(row.index);
  round.leave();
  return round;
}

template <class Method, class Share, template <class> class Prologue,
          template <class> class Epilogue>
COMMD_ALL_REDUCE_KERNEL all_reduce_one_tile(const __grid_constant__ AllReduceArgs args) {
  constexpr bool kHasSiblings =
      Share::kMaySplit && Method::kTrips == 1 && !Epilogue<Share>::kIsBrief;
  fetch_parameters(args);
  if constexpr (kHasSiblings) Siblings::gather();
  take_turn(args.round);
  const Round round = run_one_tile<Method, Share, Prologue, Epilogue>(args, args, Stay::kOneRound);
  if (kHasSiblings && !round.ok()) Siblings::outwait();
}

/// Step s sends the team's row s, and finishes the one that it sent Method::kTrips steps before.
template <class Method, class Share, class Prologue, class Epilogue>
__device__ __forceinline__ void stream_rows(const Plan& plan, Round& round, const Share& share,
                                            const Prologue& prologue, Epilogue& epilogue,
                                            typename Prologue::Started input) {
  const int steps = share.turns() + Method::kTrips;
  const auto load_input = [&](int turn) {
    return share.has_row(turn) ? prologue.start(share.row(turn).index, share.first_tile())
                               : typename Prologue::Started{};
  };
  // One-shot has little else to do, and so starts each load a step early.
  constexpr bool kLoadsAhead = Method::kTrips == 1 || sizeof(input) < sizeof(Packet);
  typename Share::Tile sent{};
  for (int step = 0; step < steps; ++step) {
    const auto sent_before = sent;
    if (!kLoadsAhead && step > 0) input = load_input(step);
    if (share.has_row(step))
      sent = Method::send_row(plan, round, share, prologue, share.row(step), input);
    if (!share.has_row(step - Method::kTrips)) {
      if (kLoadsAhead) input = load_input(step + 1);
      if (step == 0) round.meet_peers();
      if (!round.sync()) return;
      continue;
    }
    const Row row = share.row(step - Method::kTrips);
    const bool ok = epilogue(round, row.index, [&](int tile) {
      const auto sum = Method::receive(plan, round, share, row, tile, [&] {
        return Method::kKeepsInput ? sent_before : prologue.own(round, row, tile);
      });
      if (kLoadsAhead) input = load_input(share.is_last(tile) ? step + 1 : steps);
      return sum;
    });
    if (!ok) return;
    if (step == Method::kTrips) round.release_dependents();
  }
}

/// Beside stream_rows(), step s sums the rank's segment of row s - 1.
template <class Method, class Share, class Prologue>
__device__ __forceinline__ void stream_sums(const Plan& plan, Round& round, const Share& share,
                                            const Prologue& prologue) {
  const int thread = static_cast<int>(threadIdx.x) - plan.threads;
  const int last_turn = share.turns();
  for (int turn = -1; turn <= last_turn; ++turn) {
    if (share.has_row(turn)) {
      Method::template reduce<typename Share::Format>(plan, round, prologue, share.row(turn),
                                                      thread, plan.summing_threads);
    }
    if (!round.sync()) return;
  }
}

template <class Share, class Epilogue>
__device__ void pad_with_all_teams(const Plan& plan, const Share& share, const Epilogue& epilogue) {
  epilogue.pad(share.first_row() * plan.threads + static_cast<int>(threadIdx.x),
               plan.row_step * plan.threads);
}

/// For any call, an empty one too. Each block works through its rows in steps, with one barrier a
/// step. Whatever a step reads was sent a step earlier, so in the steady state it never waits.
template <class Method, class Share, template <class> class Prologue,
          template <class> class Epilogue>
COMMD_ALL_REDUCE_KERNEL all_reduce_streaming(const __grid_constant__ AllReduceArgs args) {
  const Plan& plan = args.plan;
  const Share share(plan);
  const bool is_helper = threadIdx.x >= plan.threads;
  take_turn(args.round);
  const Prologue<Share> prologue(args, share);
  typename Prologue<Share>::Started input{};
  if (!is_helper && share.has_row(0)) input = prologue.start(share.first_row(), share.first_tile());
  Epilogue<Share> epilogue(args, share);

  Round round(args.round);
  if (round.ok() && !is_helper) {
    if (Round::block() == 0) round.greet_peers();
    stream_rows<Method>(plan, round, share, prologue, epilogue, input);
    pad_with_all_teams(plan, share, epilogue);
  } else if (round.ok() && threadIdx.x >= plan.threads + plan.summing_threads) {
    pace_ring(round, share.turns() + Method::kTrips, share.turns() > kRingTurns);
  } else if constexpr (Method::kTrips == 2) {
    if (round.ok()) stream_sums<Method>(plan, round, share, prologue);
  }
  if (!round.ok() && !is_helper) share.for_rows([&](int row) { epilogue.poison(row); });
  round.leave();
}

}  // namespace commd::gpu
