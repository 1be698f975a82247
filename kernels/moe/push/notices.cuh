// How the blocks of a call agree on a transport, and learn when a peer is done with their arena.
#pragma once

#include <cstdint>

#include "kernels/moe/block.cuh"

namespace commd::gpu {

class Notices {
 public:
  /// Which choice of the rank's message this thread sends. The notice's words come before the first.
  static __device__ int own_choice(const MoePlan& plan) {
    return (plan.blocks.value - block()) * kMoeThreads - 1 - Notice::kWords -
           static_cast<int>(threadIdx.x);
  }

  /// Comes before the Collective's barrier. Gives a thread its word of the notice, if it has one.
  static __device__ Fields prepare(const MoeArgs& args) {
    const Group& group = args.collective.group;
    if (group.elastic && threadIdx.x == kWarpSize) {
      state().spoiled = load_sys(group.gate->spoiled);
      state().swept = load_sys(group.gate->swept);
    }
    const int index = own_choice(args.plan) + Notice::kWords;
    return index < Notice::kWords ? args.plan.push.notice.words[index] : Fields{};
  }

  __device__ Notices(const MoeArgs& args, MoeCollective& collective)
      : args_(args),
        collective_(collective),
        own_slot_(pinned(&slot(collective.rank()))),
        tag_(static_cast<std::uint32_t>(Tagged::make(MoeCollective::operation(), 0) >> 32)),
        members_(MoeCollective::members()) {}

  [[nodiscard]] __device__ MoeCollective& collective() const { return collective_; }
  [[nodiscard]] __device__ RankSet members() const { return members_; }
  [[nodiscard]] __device__ bool has(int peer) const { return includes(members_, peer); }
  /// The rank that this lane listens to. A lane with no member of its own has this rank.
  [[nodiscard]] __device__ int own_peer() const { return has(lane()) ? lane() : collective_.rank(); }
  [[nodiscard]] __device__ PushSlot& slot(int owner) const {
    return slot_of(collective_, owner).push;
  }
  [[nodiscard]] __device__ PushSlot& own_slot() const { return *own_slot_; }
  [[nodiscard]] __device__ const std::uint64_t& choice(int source, int index) const {
    return (own_slot().messages[0] + Notice::kWords)[message_word(source, index)];
  }

  /// For a Tagged word: below kStale if it is this operation's. The greatest of several tells of all.
  [[nodiscard]] __device__ std::uint32_t age(std::uint64_t word) const {
    return static_cast<std::uint32_t>(word >> 32) - tag_;
  }
  static constexpr std::uint32_t kStale = 0xFFFF;
  [[nodiscard]] __device__ std::uint64_t tagged(std::uint64_t payload) const {
    return std::uint64_t{tag_} << 32 | payload;
  }

  /// Whether a spoiled operation may have left rows in the inboxes.
  [[nodiscard]] __device__ bool inboxes_are_dirty() const {
    return args_.collective.group.elastic && state().spoiled != 0 &&
           (state().spoiled >= state().swept || state().swept == MoeCollective::operation());
  }

  /// For every block of a call that found them dirty, and has succeeded. Every member has therefore
  /// ended the earlier calls, and none pushes in this one.
  __device__ void sweep_inboxes() const {
    const Group& group = args_.collective.group;
#pragma unroll 1
    for (int parity = 0; parity < 2; ++parity) {
      PushSlot& slot = reinterpret_cast<MoeSlot&>(group.slot(group.rank, parity)).push;
      fill_bytes(slot.inbox[0], sizeof slot.inbox, Slot::kFillByte,
                 block() * kMoeThreads + threadIdx.x, args_.plan.blocks.value * kMoeThreads);
    }
    if (threadIdx.x == 0) store_sys(group.gate->swept, MoeCollective::operation());
  }

  /// Sends every member the rank's message. `make_choice(index, payload)` is false for one that it
  /// withholds, so that no peer can finish the call either.
  ///
  /// Every operation does this, so that no word gets as old as its tag's range. For the same reason
  /// it erases one of the choices beyond its own, in turn.
  template <class MakeChoice>
  __device__ __forceinline__ void send(Fields own_word, unsigned ways,
                                       MakeChoice make_choice) const {
    const int choices = args_.plan.push.choices;
    int index = own_choice(args_.plan);
    if (index > choices) return;
    std::uint64_t payload = complete(own_word, index + Notice::kWords, ways);
    RankSet peers = members_;
    if (index >= 0 && index < choices && !make_choice(index, payload)) peers = 0;
    std::uint64_t word = tagged(payload);
    if (index == choices) {
      index = static_cast<int>((tag_ >> 17) % kMaxPushChoices);
      if (index < choices) peers = 0;
      word = PushSlot::kNothing;
    }
    const unsigned at = message_word(collective_.rank(), Notice::kWords + index);
#pragma unroll 1
    for (; peers != 0; peers ^= only(last_of(peers)))
      store_sys(*(slot(last_of(peers)).messages[0] + at), word);
  }

  /// For a warp. A lane that `is_wanted` gets the payload of a Tagged word that is sure to be sent.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t await(const std::uint64_t& word,
                                                               bool is_wanted) const {
    std::uint64_t seen = tagged(0);
    wait([&] {
      if (is_wanted) seen = load_sys(word);
      return age(seen) < kStale;
    });
    return static_cast<std::uint32_t>(seen);
  }

  /// For a warp. Polls until all its lanes are `ready()`, or the call fails.
  template <class Ready>
  __device__ __forceinline__ void wait(Ready ready) const {
    collective_.wait([&] { return __all_sync(kAllLanes, ready()) != 0; }, Lanes::kAll);
  }

  /// Whether all notices come within some microseconds. The same for the whole block.
  [[nodiscard]] __device__ bool come_soon() const {
    constexpr int kMostPolls = 64;
    if (warp() == 0) {
      bool has_come = !has(lane());
#pragma unroll 1
      for (int polls = 0; polls < kMostPolls && !has_come; ++polls)
        has_come = age(load_sys(own_slot().messages[lane()][Notice::kStamp])) < kStale;
      state().came_soon = __all_sync(kAllLanes, has_come);
    }
    return collective_.sync() && state().came_soon;
  }

  /// Waits for every rank's header and notice, and compares the calls. False for the whole block if
  /// it has failed.
  template <bool kCombines>
  [[nodiscard]] __device__ __forceinline__ bool hear() const {
    collective_.check_headers();
    if (warp() == 1) read_notices<kCombines>();
    // Ranks that make different calls send odd notices too, so that is reported first.
    if (!collective_.sync()) return false;
    if (state().shared_ways < kLooksWrong) return true;
    if (warp() == 0 && has(lane())) {
      if (const FaultKind kind = compare(args_, lane()); kind != FaultKind::kNone)
        refuse_offer(collective_, args_.op, kind, lane(), {.tokens = of(lane()).tokens()});
    }
    return collective_.sync();
  }

  // These follow hear(). A rank that is no member has no tokens.

  static __device__ const Notice& of(int peer) { return state().heard[peer]; }
  static __device__ Transport transport() { return Ways::choose(state().shared_ways); }
  static __device__ bool is_any_grouped() { return (state().shared_ways & Ways::kUngrouped) == 0; }
  static __device__ int most_tokens() { return state().most_tokens; }
  static __device__ std::uint32_t new_stamp() {
    return of(__ffs(static_cast<int>(MoeCollective::members())) - 1).words[Notice::kTokens].low;
  }
  [[nodiscard]] __device__ std::byte* in_arena(int peer, int plane) const {
    return args_.arenas.bases[peer] +
           std::uint64_t{of(peer).words[Notice::kOffsets + plane].low} * kPacketBytes;
  }

  /// For the envoy, a barrier after the block's last access to its peers' arenas.
  __device__ void finish(bool has_succeeded = true) const {
    if (has(lane()))
      store_sys(slot(lane()).finished[block()][collective_.rank()],
                PushSlot::outcome(MoeCollective::operation(), has_succeeded));
  }

  /// For the envoy. The kernel cannot end until every block of every peer has finished. It also
  /// shows that no peer had left before this block finished, since abandon() takes the word back.
  __device__ void await_finished() const {
    const std::uint64_t wanted = PushSlot::outcome(MoeCollective::operation(), true);
    const std::uint64_t& word = own_slot().finished[block()][own_peer()];
    wait([&] { return load_acquire(word) == wanted; });
  }

  /// For a block that has failed, before it poisons the outputs. If peers may store into those, it
  /// takes back the notice that lets them, and gives any that has begun the call time to stop.
  __device__ void abandon(bool has_offered_outputs) const {
    constexpr std::uint64_t kMostWaitNs = 200'000'000;
    if (warp() != kEnvoy || !collective_.has(lane())) return;
    const std::uint64_t operation = MoeCollective::operation();
    fence_system();
    finish(false);
    if (has_offered_outputs)
      store_sys(slot(lane()).messages[collective_.rank()][Notice::kStamp], PushSlot::kNothing);
    fence_system();
    Signature signature{};
    if (!has_offered_outputs || !ArrivedHeaders{args_.collective.group, operation}(lane(), signature))
      return;
    const std::uint64_t& word = own_slot().finished[block()][lane()];
    const Pause pause;
    while (!PushSlot::is_outcome_of(load_acquire(word), operation) && pause() < kMostWaitNs) {
    }
  }

 private:
  /// Beside the shared Ways: compare() may find something.
  static constexpr unsigned kLooksWrong = 1U << 16;

  struct State {
    Notice heard[kMaxRanks];
    unsigned shared_ways;
    int most_tokens;
    std::uint64_t spoiled;  // As in the gate.
    std::uint64_t swept;
    bool came_soon;
  };

  static __device__ State& state() {
    __shared__ State block_state;
    return block_state;
  }

  static __device__ unsigned message_word(int source, int index) {
    return source * (Notice::kWords + kMaxPushChoices) + index;
  }

  [[nodiscard]] __device__ std::uint16_t absent() const { return ~members_; }

  /// Adds what only the kernel knows to word `index` of the notice.
  [[nodiscard]] __device__ std::uint64_t complete(Fields word, int index, unsigned ways) const {
    if (index == Notice::kShape) word.high = absent();
    if (index == Notice::kStamp) word = {OldHandle::stamp(), static_cast<std::uint16_t>(word.high | ways)};
    if (index == Notice::kTokens) word.low = HandleHead::make_stamp(MoeCollective::operation(), now_ns());
    return std::uint64_t{word.high} << 32 | word.low;
  }

  /// For a warp, which has a lane for each rank.
  template <bool kCombines>
  __device__ __forceinline__ void read_notices() const {
    constexpr int kWords = kCombines ? Notice::kOffsets + 2 : Notice::kWords;
    const std::uint64_t* sent = own_slot().messages[0] + message_word(own_peer(), 0);
    std::uint64_t seen[Notice::kWords];
    wait([&] {
      std::uint32_t oldest = 0;
#pragma unroll
      for (int i = 0; i < kWords; i += 2) peek_pair(sent + i, seen + i);
#pragma unroll
      for (int i = 0; i < kWords; ++i) oldest = max(oldest, age(seen[i]));
      return oldest < kStale;
    });
    acquire_after_polling(sent[0]);
    if (!has(lane())) seen[Notice::kTokens] = 0;
    if (lane() < kMaxRanks) memcpy(&state().heard[lane()], seen, kWords * sizeof *seen);

    const auto low = [&](int index) { return static_cast<std::uint32_t>(seen[index]); };
    const auto high = [&](int index) { return static_cast<std::uint16_t>(seen[index] >> 32); };
    const int tokens = high(Notice::kTokens);
    const bool looks_right =
        (low(Notice::kShape) == args_.plan.offer.planes) & (high(Notice::kShape) == absent()) &
        (low(Notice::kStamp) == OldHandle::stamp()) &
        (kCombines ? !has(lane()) | (tokens == OldHandle::tokens(lane())) : tokens <= args_.op.max_tokens) &
        (low(Notice::kReach) <= static_cast<std::uint64_t>(args_.arenas.bytes) / kPacketBytes);
    const unsigned ways = __reduce_and_sync(kAllLanes, high(Notice::kStamp) | (looks_right ? kLooksWrong : 0));
    state().most_tokens = __reduce_max_sync(kAllLanes, tokens);
    state().shared_ways = ways ^ kLooksWrong;
  }

  /// Why a peer's call does not go with this one, or kNone. A pull finds that out itself.
  static __device__ __noinline__ FaultKind compare(const MoeArgs& args, int peer) {
    if (transport() == Transport::kPull) return FaultKind::kNone;
    const Group& group = args.collective.group;
    const Fields* words = of(peer).words;
    const Offer offer{.planes = words[Notice::kShape].low,
                      .stamp = words[Notice::kStamp].low,
                      .members = static_cast<std::uint16_t>(~words[Notice::kShape].high),
                      .tokens = of(peer).tokens()};
    const FaultKind kind =
        compare_offer(args.op, args.plan, group, OldHandle::stamp(), MoeCollective::members(), offer);
    if (kind != FaultKind::kNone) return kind;
    if (args.op.kind == OpKind::kCombine && offer.tokens != OldHandle::tokens(peer))
      return FaultKind::kStaleHandle;
    return is_mapped(0, std::int64_t{words[Notice::kReach].low} * kPacketBytes, args.arenas.bytes,
                     group.status->ranks[group.rank].mapped_arena_bytes)
               ? FaultKind::kNone
               : FaultKind::kBadOffer;
  }

  const MoeArgs& args_;
  MoeCollective& collective_;
  PushSlot* own_slot_;
  std::uint32_t tag_;  // The upper half of a Tagged word with no payload.
  RankSet members_;
};

}  // namespace commd::gpu
