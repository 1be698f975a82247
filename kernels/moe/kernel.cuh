// The kernel of every MoE operation. A small call is pushed, if all ranks can take part in that.
// Any other is pulled.
#pragma once

#include <type_traits>

#include "kernels/moe/link.cuh"
#include "kernels/moe/outputs.h"
#include "kernels/moe/push/notices.cuh"

namespace commd::gpu {

/// For operations that are always pulled.
struct NoPush {
  struct Preloaded {};

  static __device__ Preloaded prepare(const MoeArgs& /*args*/) { return {}; }
  static __device__ unsigned ways(const MoeArgs& /*args*/) { return 0; }
  static __device__ int choices(const MoeOp& /*op*/) { return 0; }
};

/// Any block may have written anywhere, so each one that fails poisons everything.
__device__ inline void poison_outputs(const MoeArgs& args) {
#pragma unroll 1
  for (int operand = MoeOp::kOutput; operand < MoeOp::kOperands; ++operand) {
    fill_bytes(args.op.at[operand], args.plan.poisoned_bytes[operand - MoeOp::kOutput],
               args.op.poison(operand), threadIdx.x, kMoeThreads);
  }
}

/// Checks what needs no peer. False for the whole block if its handle is of no use; the next
/// barrier tells of anything else.
__device__ inline bool check_call(const MoeArgs& args, MoeCollective& collective) {
  const FaultKind kind = OldHandle::judge(args.op);
  if (threadIdx.x == kMoeThreads - 1) {
    if (block() == 0 && !alternate_halves(*args.collective.group.gate, args.half))
      collective.refuse(FaultKind::kUnpairedHook, only(collective.rank()));
    if (kind != FaultKind::kNone) refuse_offer(collective, args.op, kind, collective.rank(), {});
  }
  return kind == FaultKind::kNone;
}

/// What a block has left to do when push() returns.
struct Rest {
  bool pulls = false;
  Half half = Half::kWhole;  ///< Of the pull.
  bool ends_directly = false;
};

/// `ways` are this rank's, and are not none.
template <class Push>
__device__ __forceinline__ Rest push(const MoeArgs& args, const Notices& notices, Push& call,
                                     unsigned ways) {
  const Half half = args.half;
  // A rank that would choose the inboxes fills them at once, and retracts that if it was wrong.
  // Peers of an elastic buffer must be heard first, since they may be sweeping theirs.
  const bool must_hear = args.collective.group.elastic || Push::needs_choices_to_send(args.op);
  const bool guesses = !must_hear && Ways::choose(ways) == Transport::kInbox;
  if (half != Half::kReceive) {
    call.send_choices();
    if (guesses) call.template send_to_inboxes<true>();
  }
  // The send half of a call leaves the rows to its receive half if peers are late. In an elastic
  // buffer it waits, or a worker that stalled between the halves could not be masked.
  if (half == Half::kSend && (guesses || !(must_hear || notices.come_soon()))) return {};
  std::uint64_t& sent = notices.own_slot().sent[block()];
  const bool has_sent = half == Half::kReceive && load_sys(sent) == MoeCollective::operation();
  if (!notices.hear([&] { call.hear_meanwhile(); })) return {};

  const Transport transport = Notices::transport();
  if (guesses && transport != Transport::kInbox) call.retract();
  // A rank's blocks wait for each other as they stage, so all must do that in one half.
  if (half == Half::kSend && transport == Transport::kPull && !must_hear) return {};
  if (half == Half::kSend && threadIdx.x == 0) store_sys(sent, MoeCollective::operation());
  if (transport == Transport::kPull)
    return {true, half == Half::kReceive && !has_sent ? Half::kWhole : half};

  if (transport == Transport::kInbox && !guesses && !has_sent) call.template send_to_inboxes<false>();
  if (!call.place_rows()) return {};
  if (transport == Transport::kDirect && !has_sent) call.send_directly();
  if (half == Half::kSend) return {};
  call.receive(transport);
  return {.ends_directly = transport == Transport::kDirect};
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

/// For a block that the gate has let in. Returns its Ways.
template <class Pull, class Push>
__device__ __forceinline__ unsigned run(const MoeArgs& args, const Notices& notices,
                                        const typename Push::Preloaded& preloaded) {
  MoeCollective& collective = notices.collective();
  const bool sweeps = Notices::inboxes_are_dirty();
  const unsigned ways = Push::ways(args) & (sweeps ? Ways::kDirect : Ways::kAll);
  if (args.half != Half::kReceive) {
    notices.send(ways, ways == 0 ? 0 : Push::choices(args.op));
    if (block() == 0) collective.send_header();
  }
  Rest rest{.pulls = check_call(args, collective), .half = args.half};
  if constexpr (!std::is_same_v<Push, NoPush>) {
    Push call(args, notices, preloaded);
    if (rest.pulls && ways != 0) rest = push(args, notices, call, ways);
  }
  if (rest.pulls) pull<Pull>(args, collective, rest.half);

  if (collective.sync()) {
    if (threadIdx.x == 0) collective.observe_failure();
    if (rest.ends_directly && warp() == kEnvoy) {
      // A combine has used all that it read, so it needs no fence.
      if (args.op.kind == OpKind::kCombine) notices.finish();
      notices.await_finished();
    }
  }
  if (collective.sync() && sweeps && args.half != Half::kSend) notices.sweep_inboxes();
  return ways;
}

template <class Pull, class Push = NoPush>
__global__ void __launch_bounds__(kMoeThreads, 1) exchange(const __grid_constant__ MoeArgs args) {
  fetch_parameters(args);
  take_turn(args.collective);
  const typename Push::Preloaded preloaded = Push::prepare(args);
  OldHandle::prepare(args);
  Notices::prepare(args);
  MoeCollective collective(args.collective, args.half);
  const Notices notices(args, collective);
  const bool has_entered = collective.ok();
  const unsigned ways = has_entered ? run<Pull, Push>(args, notices, preloaded) : 0;
  if (!collective.ok()) {
    const bool spoiled = collective.publish_failure();
    if (has_entered) {
      if (args.plan.is_in_place()) Link::withdraw(collective);
      notices.abandon(args.op.kind == OpKind::kDispatch && (ways & Ways::kDirect) != 0);
      collective.sync();
    }
    poison_outputs(args);
    if (spoiled) {
      collective.sync();
      if (threadIdx.x == 0) mark_handle_spoiled(args.op);
      collective.pass_over(args.half);
    }
  }
  collective.leave(args.half);
}

}  // namespace commd::gpu
