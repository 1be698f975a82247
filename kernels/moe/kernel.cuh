// The kernel of every MoE operation. A small call is pushed, if all ranks can take part in that.
// Any other is pulled.
#pragma once

#include <type_traits>

#include "kernels/moe/link.cuh"
#include "kernels/moe/outputs.h"
#include "kernels/moe/push/notices.cuh"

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

/// What a block has left to do when push() returns.
enum class Rest : std::uint8_t { kNothing, kAwaitFinished, kPull, kPullBothHalves };

/// `ways` are this rank's, and are not none.
template <class Push>
__device__ __forceinline__ Rest push(const MoeArgs& args, const Notices& notices, const Push& call,
                                     unsigned ways) {
  const Half half = args.half;
  // A rank that would choose the inboxes fills them at once, and retracts that if it was wrong.
  // Peers of an elastic buffer must be heard first, since they may be sweeping theirs.
  const bool must_hear = args.collective.group.elastic || Push::needs_choices_to_send(args.op);
  const bool guesses = !must_hear && Ways::choose(ways) == Transport::kInbox;
  bool has_sent = false;
  bool sends = guesses && half != Half::kReceive;
  bool has_heard = false;
  Transport transport = Transport::kInbox;
  call.encode();
  // It sends before it hears, or after. This loop keeps the kernel to one copy of each.
#pragma unroll 1
  do {
    if (sends) call.send_to_inboxes();
    if (has_heard) break;
    // The send half of a call leaves the rows to its receive half if peers are late. In an elastic
    // buffer it waits, or a worker that stalled between the halves could not be masked.
    if (half == Half::kSend && (guesses || !(must_hear || notices.come_soon()))) return Rest::kNothing;
    if (!notices.template hear<Push::kCombines>()) return Rest::kNothing;
    has_heard = true;
    transport = Notices::transport();
    if (half == Half::kWhole && transport == (guesses ? Transport::kInbox : Transport::kDirect)) break;

    if (guesses && transport != Transport::kInbox) call.retract();
    // A rank's blocks wait for each other as they stage, so all must do that in one half.
    if (half == Half::kSend && transport == Transport::kPull && !must_hear) return Rest::kNothing;
    std::uint64_t& sent = notices.own_slot().sent[block()];
    if (half == Half::kSend && threadIdx.x == 0) store_sys(sent, MoeCollective::operation());
    has_sent = half == Half::kReceive && load_sys(sent) == MoeCollective::operation();
    if (transport == Transport::kPull)
      return half == Half::kReceive && !has_sent ? Rest::kPullBothHalves : Rest::kPull;
    sends = transport == Transport::kInbox && !guesses && !has_sent;
  } while (sends);

  if (!call.place_rows()) return Rest::kNothing;
  if (transport == Transport::kDirect && !has_sent) call.send_directly();
  if (half == Half::kSend) return Rest::kNothing;
  call.receive(transport);
  return transport == Transport::kDirect ? Rest::kAwaitFinished : Rest::kNothing;
}

template <class Pull>
__device__ __forceinline__ void pull(const MoeArgs& args, MoeCollective& collective, Half half) {
  Link::prepare();
  Pull::prepare(args);
  if (!collective.sync()) return;
  Link link(args, collective, half);
  Pull call(args, link);
  if ((half == Half::kReceive || call.send()) && half != Half::kSend) call.receive();
}

/// For a block that the gate has let in.
template <class Pull, class Push>
__device__ __forceinline__ void run(const MoeArgs& args, const Notices& notices,
                                    Fields own_word, typename Push::Preloaded& first) {
  MoeCollective& collective = notices.collective();
  const bool sweeps = notices.inboxes_are_dirty();
  const unsigned ways = Push::ways(args) & (sweeps ? Ways::kDirect : Ways::kAll);
  const bool has_sound_handle = OldHandle::given().fits(args.op, notices.members());
  const Push call(args, notices, first);
  if (args.half != Half::kReceive) {
    notices.send(own_word, ways, [&](int index, std::uint64_t& payload) {
      return has_sound_handle && call.make_choice(index, payload);
    });
  }
  if (block() == 0) {
    if (args.half != Half::kReceive) collective.send_header();
    if (threadIdx.x == kWarpSize && !alternate_halves(*args.collective.group.gate, args.half))
      collective.refuse(FaultKind::kUnpairedHook, only(collective.rank()));
  }

  Rest rest = Rest::kPull;
  if constexpr (!std::is_same_v<Push, NoPush<Push::kCombines>>) {
    if (has_sound_handle && ways != 0) rest = push(args, notices, call, ways);
  }
  if (rest >= Rest::kPull && has_sound_handle) {
    pull<Pull>(args, collective, rest == Rest::kPull ? args.half : Half::kWhole);
  } else if (!has_sound_handle && threadIdx.x == 0) {
    refuse_offer(collective, args.op, OldHandle::given().judge(args.op, notices.members()),
                 collective.rank(), {});
  }

  if (collective.sync()) {
    if (threadIdx.x == 0) collective.observe_failure();
    if (rest == Rest::kAwaitFinished && warp() == kEnvoy) {
      // A combine has used all that it read, so it needs no fence.
      if (Push::kCombines) notices.finish();
      notices.await_finished();
    }
  }
  if (collective.sync() && sweeps && args.half != Half::kSend)
    notices.sweep_inboxes();
}

/// For a block that has failed. It may have run, if it `has_entered`.
__device__ __forceinline__ void give_up(const MoeArgs& args, const Notices& notices,
                                        bool has_entered) {
  MoeCollective& collective = notices.collective();
  const bool spoiled = collective.publish_failure();
  if (has_entered) {
    if (args.plan.is_in_place()) Link::withdraw(collective);
    notices.abandon(args.op.kind == OpKind::kDispatch &&
                    (args.plan.push.own_ways & Ways::kDirect) != 0);
    collective.sync();
  }
  poison_outputs(args);
  if (!spoiled) return;
  collective.sync();
  if (threadIdx.x == 0) mark_handle_spoiled(args.op);
  collective.pass_over(args.half);
}

template <class Pull, class Push = NoPush<>>
__global__ void __launch_bounds__(kMoeThreads, 1) exchange(const __grid_constant__ MoeArgs args) {
#ifndef NOFETCH
  fetch_parameters(args);
#endif
  take_turn(args.collective);
  Fields own_word;
  typename Push::Preloaded first;
  MoeCollective collective(args.collective, args.half, [&] {
    OldHandle::prepare<Push::kCombines>(args);
    own_word = Notices::prepare(args);
    Push::prepare(args, first);
  });
  const Notices notices(args, collective);
  const bool has_entered = collective.ok();
  if (has_entered)
    run<Pull, Push>(args, notices, own_word, first);
  if (!collective.ok())
    give_up(args, notices, has_entered);
  collective.leave(args.half);
}

}  // namespace commd::gpu
