#pragma once

#include "kernels/all_reduce/algorithms.cuh"
#include "kernels/all_reduce/epilogues.cuh"

namespace commd::gpu {

#define COMMD_ALL_REDUCE_KERNEL \
  __global__ void __launch_bounds__(kMaxBlockThreads, kThreadsPerSm / kMaxBlockThreads)

/// For calls so small that each thread has one tile. Latency is all that counts, so every load
/// flies before the ticket, and the calls are compared while the last stores drain. An extra block,
/// with no row, greets the peers and watches for trouble.
template <class Method, class Share, template <class> class Epilogue>
COMMD_ALL_REDUCE_KERNEL all_reduce_one_tile(const __grid_constant__ AllReduceArgs args) {
  const Share share(args.plan);
  const int row = share.first_row();
  const bool has_row = row < args.plan.rows;
  wait_for_earlier_kernels(args.round);
  typename Share::Tile input{};
  Epilogue<Share> epilogue(args, share);
  if (has_row) {
    input = share.load(args.op.input, row, share.first_tile());
    if constexpr (Method::kAlgorithm == Algorithm::kOneShot) epilogue.load_early();
  }

  Round round(args.round);
  if (round.ok() && has_row) {
    Method::send_row(args, round, share, row, row, input);
    Method::finish_tile(args, round, share, epilogue, input);
  } else if (round.ok() && blockIdx.y == 0) {
    round.greet_peers();
  }
  round.meet_peers();
  if (!round.sync()) epilogue.poison();
  round.leave();
}

/// For any call, an empty one too.
template <class Method, class Share, template <class> class Epilogue>
COMMD_ALL_REDUCE_KERNEL all_reduce_in_laps(const __grid_constant__ AllReduceArgs args) {
  const Plan& plan = args.plan;
  const Share share(plan);
  wait_for_earlier_kernels(args.round);
  int begin = share.first_row();
  typename Share::Tile first_tile{};
  if (begin < plan.rows) first_tile = share.load(args.op.input, begin, share.first_tile());
  Epilogue<Share> epilogue(args, share);

  Round round(args.round);
  if (round.ok() && Round::block() == 0) round.greet_peers();
  for (bool first_lap = true; round.ok(); first_lap = false) {
    if (begin < plan.rows) Method::send_row(args, round, share, begin, begin, first_tile);
    if (first_lap) round.meet_peers();
    if (begin >= plan.rows) {
      round.sync();
      break;
    }
    Method::finish_lap(args, round, share, epilogue, begin, min(plan.rows, begin + plan.lap_rows));
    begin += plan.lap_rows;
    if (begin >= plan.rows || !round.ok() || !round.handshake()) break;
    first_tile = share.load(args.op.input, begin, share.first_tile());
  }
  if (!round.ok()) epilogue.poison();
  round.leave();
}

}  // namespace commd::gpu
