// A block's way through a call that is pushed, for its control warp and for its data warps.
//
// A kernel starts with a cold instruction cache, and every jump then costs a trip to L2. That is
// most of a small call's time. So the warps have short paths of their own, which are fetched side
// by side, and what a usual call would skip is kept out of them.
#pragma once

#include "kernels/moe/push/notices.cuh"

namespace commd::gpu {

/// What a block has left to do.
enum class Rest : std::uint8_t { kNothing, kGiveUp, kPull, kPullBothHalves };

template <class Push>
class PushedCall {
 public:
  /// This rank's Ways are not none.
  ///
  /// A rank that would choose the inboxes fills them at once, and retracts that if it was wrong.
  /// Peers of an elastic buffer must be heard first, since they may be sweeping theirs. Otherwise
  /// the send half of a call hears nobody, unless it needs their weights.
  __device__ PushedCall(const MoeArgs& args, const Notices& notices)
      : args_(args),
        notices_(notices),
        must_hear_(args.collective.group.elastic |
                   ((args.half != Half::kWhole) & Push::waits_to_send(args.op))),
        guesses_((!must_hear_) & (Ways::choose(Push::ways(args)) == Transport::kInbox)) {}

  __device__ __forceinline__ Rest control() const {
    const bool hears = args_.half != Half::kSend || must_hear_;
    if (hears && !notices_.template hear<Push::kCombines>()) {
      DataWarps::stop();
      return Rest::kGiveUp;
    }
    __syncwarp();
    // Nothing is kept over a slow hear(), which needs every register.
    MoeCollective collective = MoeCollective::rejoin(args_.collective);
    const Notices notices(args_, collective);
    return PushedCall(args_, notices).see_through(hears ? Notices::transport() : Transport::kPull);
  }

  __device__ __forceinline__ void move_data(Push& call) const {
    bool sends = guesses_ ? args_.half != Half::kReceive : !has_sent();
    Transport transport = guesses_ ? Transport::kInbox : Transport::kDirect;
    call.encode();
    if (args_.half == Half::kSend && !guesses_) transport = DataWarps::sync_for_verdict();
#pragma unroll 1
    while (transport != Transport::kPull) {
      const bool tries_inbox = transport == Transport::kInbox;
      if (tries_inbox ? attempt<Transport::kInbox>(call, sends, transport)
                      : attempt<Transport::kDirect>(call, sends, transport))
        break;
      if (tries_inbox && guesses_) call.retract();
      sends = !has_sent();
      call.rewind();
    }
    DataWarps::report(DataWarps::kDone);
  }

 private:
  /// Whether a send half has sent by the transport that the ranks chose.
  [[nodiscard]] __device__ bool has_sent() const {
    return (args_.half == Half::kReceive) & must_hear_;
  }

  /// The rest of control().
  __device__ __forceinline__ Rest see_through(Transport transport) const {
    MoeCollective& collective = notices_.collective();
    const Half half = args_.half;
    DataWarps::decide(transport);
    const bool is_direct = transport == Transport::kDirect && half != Half::kSend;
    if (!Push::kCombines && is_direct) {
      if (!DataWarps::await(collective, DataWarps::kRowsSent)) return Rest::kGiveUp;
      fence_release();
      notices_.finish();
    }
    if (!DataWarps::await(collective, DataWarps::kDone)) return Rest::kGiveUp;
    if (transport == Transport::kPull && (half != Half::kSend || must_hear_))
      return half == Half::kReceive && !has_sent() ? Rest::kPullBothHalves : Rest::kPull;

    // A combine has used all that it read, so it needs no fence.
    if (Push::kCombines && is_direct) notices_.finish();
    collective.observe_failure();
    if (is_direct) notices_.template await_finished<Push::kCombines>();
    return collective.ok() ? Rest::kNothing : Rest::kGiveUp;
  }

  /// False if the ranks have `chosen` another transport.
  template <Transport kTransport>
  __device__ __forceinline__ bool attempt(Push& call, bool sends, Transport& chosen) const {
    const bool receives = args_.half != Half::kSend;
    if (kTransport == Transport::kInbox && sends) call.send_to_inboxes();
    if (kTransport == Transport::kInbox && !receives) return true;
    call.template begin<kTransport>();
    // A guess of a combine's is never wrong, since all ranks know all counts.
    if (kTransport == Transport::kInbox && Push::kCombines) return true;
    chosen = DataWarps::sync_for_verdict();
    if (chosen != kTransport) return false;
    if (receives) call.template finish<kTransport>();
    return true;
  }

  const MoeArgs& args_;
  const Notices& notices_;
  bool must_hear_;
  bool guesses_;
};

}  // namespace commd::gpu
