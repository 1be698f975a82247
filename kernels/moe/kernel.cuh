// The kernel of every MoE operation. A small call is pushed, if all ranks can take part in that.
// Any other is pulled.
#pragma once

#include <type_traits>

#include "kernels/moe/barrier.cuh"
#include "kernels/moe/outputs.h"
#include "kernels/moe/push/call.cuh"

namespace commd::gpu {

/// For operations that are always pulled.
template <bool kIsCombine = false>
struct NoPush {
  static constexpr bool kCombines = kIsCombine;
  struct Preloaded {};

  static __device__ void prepare(const MoeArgs& /*args*/, Preloaded& /*first*/) {}
  static __device__ unsigned ways(const MoeArgs& /*args*/) { return 0; }

  __device__ NoPush(const MoeArgs& /*args*/, const Notices& /*notices*/, Preloaded& /*first*/) {}
  static __device__ bool make_choice(int /*index*/, std::uint64_t& /*payload*/) { return true; }
};

/// Any block may have written anywhere, so each one that fails poisons everything.
__device__ inline void poison_outputs(const MoeArgs& args) {
#pragma unroll 1
  for (int operand = MoeOp::kOutput; operand < MoeOp::kOperands; ++operand) {
    fill_bytes(args.op.at[operand], args.plan.poisoned_bytes[operand - MoeOp::kOutput],
               args.op.poison(operand), threadIdx.x, kMoeThreads);
  }
}

template <class Pull>
__device__ __forceinline__ void pull(const MoeArgs& args, MoeCollective& collective, Half half) {
  Link::prepare();
  Pull::prepare(args);
  if (!collective.sync()) return;
  Link link(args, collective, half);
  Pull call(args, link);
  const bool receives = half != Half::kSend || args.op.sizing == Sizing::kCounting;
  if ((half == Half::kReceive || call.send()) && receives) call.receive();
}

/// Tells the peers of the call, from the last blocks.
template <class Push>
__device__ __forceinline__ void announce(const MoeArgs& args, const Notices& notices,
                                         const Push& call, Fields own_word, unsigned ways,
                                         bool has_sound_handle) {
  MoeCollective& collective = notices.collective();
  if (args.half != Half::kReceive) {
    notices.send(own_word, ways, [&](int index, std::uint64_t& payload) {
      return has_sound_handle && call.make_choice(index, payload);
    });
  }
  if (block() != args.plan.blocks.value - 1) return;
  if (args.half != Half::kReceive) collective.send_header();
  if (warp() == kTaskWarps && lane() == 0 &&
      !alternate_halves(*args.collective.group.gate, args.half))
    collective.refuse(FaultKind::kUnpairedHook, only(collective.rank()));
}

/// For a block that the gate has let in. Does all of a call that is pushed. Only the first warp
/// learns what is left.
template <class Push>
__device__ __forceinline__ Rest start(const MoeArgs& args, MoeCollective& collective,
                                      Fields own_word, typename Push::Preloaded& first) {
  const Notices notices(args, collective);
  unsigned ways = Push::ways(args);
  if (args.collective.group.elastic && Notices::inboxes_are_dirty()) ways &= Ways::kDirect;
  const bool has_sound_handle = OldHandle::given().fits(args.op, notices.members());
  Push call(args, notices, first);
  if (block() >= args.plan.push.first_speaker)
    announce(args, notices, call, own_word, ways, has_sound_handle);
  if constexpr (!std::is_same_v<Push, NoPush<Push::kCombines>>) {
    if (has_sound_handle & (ways != 0)) {
      const PushedCall<Push> pushed(args, notices);
      if (warp() == 0) return pushed.control();
      pushed.move_data(call);
      return Rest::kNothing;
    }
  }
  // A peer that has other members and meant to push is spoiled before it makes an offer.
  const bool hears = args.collective.group.elastic && args.op.moves_tokens() && has_sound_handle;
  return hears && warp() == 0 && !Notices::hear_slowly(args) ? Rest::kGiveUp : Rest::kPull;
}

/// Does what start() has left to do, as any thread has it.
template <class Pull>
__device__ __forceinline__ void conclude(const MoeArgs& args, MoeCollective& collective,
                                         Rest rest) {
  if (barrier_or(rest == Rest::kGiveUp)) return collective.give_up();
  const bool does_both = barrier_or(rest == Rest::kPullBothHalves);
  if (barrier_or(rest != Rest::kNothing)) {
    const FaultKind kind = OldHandle::given().judge(args.op, MoeCollective::members());
    if (kind == FaultKind::kNone) {
      pull<Pull>(args, collective, does_both ? Half::kWhole : args.half);
    } else if (threadIdx.x == 0) {
      refuse_offer(collective, args.op, kind, collective.rank(), {});
    }
    if (collective.sync() && threadIdx.x == 0) collective.observe_failure();
  }
  if (collective.sync() && args.collective.group.elastic && args.half != Half::kSend &&
      Notices::inboxes_are_dirty())
    Notices::sweep_inboxes(args);
}

/// For a block that has failed. It may have run, if it `has_entered`.
__device__ __forceinline__ void give_up(const MoeArgs& args, MoeCollective& collective,
                                        bool has_entered) {
  const bool spoiled = collective.publish_failure();
  if (has_entered) {
    if (args.plan.is_in_place()) Link::withdraw(collective);
    Notices(args, collective)
        .abandon(args.op.kind == OpKind::kDispatch &&
                 (args.plan.push.own_ways & Ways::kDirect) != 0);
    collective.sync();
  }
  poison_outputs(args);
  if (!spoiled) return;
  collective.sync();
  if (threadIdx.x == 0) mark_handle_spoiled(args.op);
  collective.pass_over(args.half);
  // Nobody waits for a rank that is out, so its request might reach only some.
  if (args.op.shrinks && collective.ok() && warp() == 0 && collective.has(lane()) &&
      includes(read_members(args.collective.group), collective.rank()))
    ask_for_retry(args.collective.group, MoeCollective::operation(), lane());
}

template <class Pull, class Push = NoPush<>>
__global__ void __launch_bounds__(kMoeThreads, 1) exchange(const __grid_constant__ MoeArgs args) {
  // Only then does it overlap the kernel ahead. Otherwise it is sooner to fetch them as needed.
  if (args.collective.release == Release::kAtStart) fetch_parameters(args);
  take_turn(args.collective);
  if (args.op.is_retry && load_sys(args.collective.group.gate->retries) == 0) return;
  Fields own_word;
  typename Push::Preloaded first{};
  MoeCollective collective(args.collective, args.half, [&] {
    OldHandle::prepare<Push::kCombines>(args);
    DataWarps::prepare();
    own_word = Notices::prepare(args);
    Push::prepare(args, first);
  });
  const Rest rest =
      collective.ok() ? start<Push>(args, collective, own_word, first) : Rest::kGiveUp;

  // Nothing else is kept from above. It would be spilled for a pull, and so in every call.
  __syncwarp();
  const bool is_unusual = barrier_or((rest != Rest::kNothing) | args.collective.group.elastic);
  MoeCollective ending = MoeCollective::rejoin(args.collective);
  if (!is_unusual && ending.leave_if_plain(args.half)) return;
  conclude<Pull>(args, ending, rest);
  if (!ending.ok()) give_up(args, ending, MoeCollective::has_entered());
  if constexpr (std::is_same_v<Pull, Barrier>) Barrier::decide(args.collective.group, ending);
  ending.leave(args.half);
}

}  // namespace commd::gpu
