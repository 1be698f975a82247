#pragma once

#include "kernels/all_reduce/algorithms.cuh"
#include "kernels/all_reduce/epilogues.cuh"

namespace commd::gpu {

template <class Method, class Share, template <class> class Epilogue>
__global__ void __launch_bounds__(kMaxBlockThreads, kThreadsPerSm / kMaxBlockThreads)
    all_reduce(const __grid_constant__ AllReduceArgs args) {
  const Plan& plan = args.plan;
  const Share share(plan);
  wait_for_earlier_kernels(args.round);

  // These loads fly while the block waits for its ticket.
  int begin = share.first_row();
  typename Share::Tile first_tile{};
  if (begin < plan.rows) first_tile = share.load(args.op.input, begin, share.first_tile());
  Epilogue<Share> epilogue(args, share);

  Round round(args.round);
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
