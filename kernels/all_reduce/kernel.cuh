#pragma once

#include "kernels/all_reduce/algorithms.cuh"
#include "kernels/all_reduce/channels.cuh"
#include "kernels/all_reduce/siblings.cuh"
#include "kernels/core/ring.cuh"

namespace commd::gpu {

#define COMMD_ALL_REDUCE_KERNEL __global__ void __launch_bounds__(kThreadsPerSm, 1)

/// For calls so small that each thread has one tile. Latency is all that counts, so every load
/// flies before the gate state, and the calls are compared while the last stores drain. An extra
/// block, with no row, sends the header and watches for trouble. `call` is `args`, but for its
/// operands.
template <class Method, class ThreadTiles, template <class> class Prologue,
          template <class> class Epilogue>
__device__ __forceinline__ Collective run_one_tile(const AllReduceArgs& args,
                                                   const AllReduceArgs& call, Stay stay) {
  const ThreadTiles share(args.plan);
  const Plan& plan = args.plan;
  const Row row = share.row(0);
  const bool has_row = share.has_row(0);
  // At any other time, there would be no registers for the epilogue's loads.
  constexpr bool kLoadsAtOnce = Method::kTrips == 1 && Prologue<ThreadTiles>::kIsLight;
  const Prologue<ThreadTiles> prologue(call, share);
  typename Prologue<ThreadTiles>::Started started{};
  Epilogue<ThreadTiles> epilogue(call, share);
  if (has_row) {
    started = prologue.start(row.index, share.first_tile());
    if constexpr (kLoadsAtOnce) epilogue.load_early();
  }

  Collective collective(args.collective, stay);
  if (collective.ok() && has_row) {
    const auto input = Method::send_row(plan, collective, share, prologue, row, started);
    if constexpr (Method::kTrips == 2) {
      // Each wait is for what other lanes do before it, so no lane may start one ahead of them.
      __syncwarp();
      // The segment's packets are dealt to the row's blocks a warp at a time.
      const auto warp = static_cast<int>(threadIdx.x / kWarpSize * gridDim.y + blockIdx.y);
      Method::template reduce<typename ThreadTiles::Format>(
          plan, collective, prologue, row,
          warp * kWarpSize + static_cast<int>(threadIdx.x % kWarpSize), plan.threads * plan.parts);
      __syncwarp();
    }
    if constexpr (!kLoadsAtOnce) epilogue.load_early();
    if constexpr (Epilogue<ThreadTiles>::kIsBrief) collective.prefetch_headers_while_waiting();
    epilogue(collective, row.index, [&](int tile) {
      const auto sum = Method::receive(plan, collective, share, row, tile, [&] { return input; });
      collective.release_dependents();
      if constexpr (!Epilogue<ThreadTiles>::kIsBrief) collective.prefetch_headers();
      return sum;
    });
  } else if (collective.ok() && blockIdx.y == 0) {
    collective.send_header();
    epilogue.pad(static_cast<int>(threadIdx.x), plan.threads);
  }
  collective.check_headers();
  if (!collective.sync() && has_row) epilogue.poison(row.index);
  collective.leave();
  return collective;
}

template <class Method, class ThreadTiles, template <class> class Prologue,
          template <class> class Epilogue>
COMMD_ALL_REDUCE_KERNEL all_reduce_one_tile(const __grid_constant__ AllReduceArgs args) {
  constexpr bool kHasSiblings = ThreadTiles::kMaySplit && !Epilogue<ThreadTiles>::kIsBrief;
  fetch_parameters(args);
  if constexpr (kHasSiblings) Siblings::gather();
  take_turn(args.collective);
  const Collective collective =
      run_one_tile<Method, ThreadTiles, Prologue, Epilogue>(args, args, Stay::kOneOperation);
  if (kHasSiblings && !collective.ok()) Siblings::outwait();
}

/// Step s sends the team's row s, and finishes the one that it sent Method::kTrips steps before.
template <class Method, class ThreadTiles, class Prologue, class Epilogue>
__device__ __forceinline__ void stream_rows(const Plan& plan, Collective& collective,
                                            const ThreadTiles& share, const Prologue& prologue,
                                            Epilogue& epilogue, typename Prologue::Started input) {
  const int steps = share.turns() + Method::kTrips;
  const auto load_input = [&](int turn) {
    return share.has_row(turn) ? prologue.start(share.row(turn).index, share.first_tile())
                               : typename Prologue::Started{};
  };
  // One-shot has little else to do, and so starts each load a step early.
  constexpr bool kLoadsAhead = Method::kTrips == 1 || sizeof(input) < sizeof(Packet);
  typename ThreadTiles::Tile sent{};
  for (int step = 0; step < steps; ++step) {
    const auto sent_before = sent;
    if (!kLoadsAhead && step > 0) input = load_input(step);
    if (share.has_row(step))
      sent = Method::send_row(plan, collective, share, prologue, share.row(step), input);
    if (!share.has_row(step - Method::kTrips)) {
      if (kLoadsAhead) input = load_input(step + 1);
      if (step == 0) collective.check_headers();
      if (!collective.sync()) return;
      continue;
    }
    const Row row = share.row(step - Method::kTrips);
    const bool ok = epilogue(collective, row.index, [&](int tile) {
      const auto sum = Method::receive(plan, collective, share, row, tile, [&] {
        return Method::kKeepsInput ? sent_before : prologue.own(collective, row, tile);
      });
      if (kLoadsAhead) input = load_input(share.is_last(tile) ? step + 1 : steps);
      return sum;
    });
    if (!ok) return;
    if (step == Method::kTrips) collective.release_dependents();
  }
}

/// Beside stream_rows(), step s sums the rank's segment of row s - 1.
template <class Method, class ThreadTiles, class Prologue>
__device__ __forceinline__ void stream_sums(const Plan& plan, Collective& collective,
                                            const ThreadTiles& share, const Prologue& prologue) {
  const int thread = static_cast<int>(threadIdx.x) - plan.threads;
  const int last_turn = share.turns();
  for (int turn = -1; turn <= last_turn; ++turn) {
    if (share.has_row(turn)) {
      Method::template reduce<typename ThreadTiles::Format>(
          plan, collective, prologue, share.row(turn), thread, plan.summing_threads);
    }
    if (!collective.sync()) return;
  }
}

/// For the first block of a streamed sum.
__device__ inline void announce(const AllReduceArgs& args, const Collective& collective) {
  collective.send_header();
  if (Collective::thread() < collective.world_size())
    store_sys(collective.slot(static_cast<int>(threadIdx.x)).input_offers[collective.rank()],
              Collective::operation() << 32 | args.input_offer.bits);
}

template <class ThreadTiles, class Epilogue>
__device__ void pad_with_all_teams(const Plan& plan, const ThreadTiles& share,
                                   const Epilogue& epilogue) {
  epilogue.pad(share.first_row() * plan.threads + static_cast<int>(threadIdx.x),
               plan.row_step * plan.threads);
}

template <class ThreadTiles, class Prologue>
__device__ __forceinline__ Prologue::Started start_first_row(const Plan& plan,
                                                             const ThreadTiles& share,
                                                             const Prologue& prologue) {
  return threadIdx.x < plan.threads && share.has_row(0)
             ? prologue.start(share.first_row(), share.first_tile())
             : typename Prologue::Started{};
}

/// Each block works through its rows in steps, with one barrier a step. Whatever a step reads was
/// sent a step earlier, so in the steady state it never waits. If it `is_started`, `input` is that
/// of the first row.
template <class Method, class ThreadTiles, class Prologue, class Epilogue>
__device__ __forceinline__ void push_rows(const AllReduceArgs& args, Collective& collective,
                                          ThreadTiles& share, const Prologue& prologue,
                                          Epilogue& epilogue, typename Prologue::Started input,
                                          bool is_started) {
  const Plan& plan = args.plan;
  const Channels channels(args, share);
  if (threadIdx.x < plan.threads) {
    channels.for_each(collective, [&] {
      if (!is_started) input = start_first_row(plan, share, prologue);
      stream_rows<Method>(plan, collective, share, prologue, epilogue, input);
      pad_with_all_teams(plan, share, epilogue);
      input = {};
      is_started = false;
    });
  } else if (threadIdx.x >= plan.threads + plan.summing_threads) {
    channels.for_each(collective, [&] {
      pace_ring(collective, share.channel(), share.turns() + Method::kTrips,
                share.turns() > kRingTurns,
                Method::kTrips == 2 && args.collective.group.multicast != nullptr);
    });
  } else if constexpr (Method::kTrips == 2) {
    channels.for_each(collective, [&] { stream_sums<Method>(plan, collective, share, prologue); });
  }
}

/// For any call, an empty one too.
template <class Method, class ThreadTiles, template <class> class Prologue,
          template <class> class Epilogue>
COMMD_ALL_REDUCE_KERNEL all_reduce_streaming(const __grid_constant__ AllReduceArgs args) {
  ThreadTiles share(args.plan);
  const Channels channels(args, share);
  take_turn(args.collective);
  const Prologue<ThreadTiles> prologue(args, share);
  typename Prologue<ThreadTiles>::Started input{};
  if (!channels.is_spare()) input = start_first_row(args.plan, share, prologue);
  Epilogue<ThreadTiles> epilogue(args, share);

  Collective collective(args.collective);
  if (collective.ok() && Collective::block() == 0) announce(args, collective);
  if (channels.begin(collective))
    push_rows<Method>(args, collective, share, prologue, epilogue, input, !channels.is_spare());
  if (!collective.ok()) channels.poison(epilogue);
  collective.leave();
}

}  // namespace commd::gpu
