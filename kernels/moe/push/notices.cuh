// How the blocks of a call agree on a transport, and learn when a peer is done with their arena.
#pragma once

#include <cstdint>

#include "kernels/moe/push/data_warps.cuh"

namespace commd::gpu {

class Notices {
 public:
  /// Which choice of the rank's message this thread sends. The notice's words come before the
  /// first.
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
  [[nodiscard]] __device__ int own_peer() const {
    return has(lane()) ? lane() : collective_.rank();
  }
  [[nodiscard]] __device__ PushSlot& slot(int owner) const {
    return slot_of(collective_, owner).push;
  }
  [[nodiscard]] __device__ PushSlot& own_slot() const { return *own_slot_; }
  [[nodiscard]] __device__ const std::uint64_t& choice(int source, int index) const {
    return (own_slot().messages[0] + Notice::kWords)[message_word(source, index)];
  }

  /// Of the notice that this lane listens to.
  [[nodiscard]] __device__ const std::uint64_t& heard_word(int index) const {
    return (own_slot().messages[0] + index)[message_word(own_peer(), 0)];
  }

  /// For a Tagged word: below kStale if it is this operation's. The greatest of several tells of
  /// all.
  [[nodiscard]] __device__ std::uint32_t age(std::uint64_t word) const {
    return static_cast<std::uint32_t>(word >> 32) - tag_;
  }
  static constexpr std::uint32_t kStale = 0xFFFF;
  [[nodiscard]] __device__ std::uint64_t tagged(std::uint64_t payload) const {
    return std::uint64_t{tag_} << 32 | payload;
  }

  /// For an elastic buffer: whether a spoiled operation may have left rows in the inboxes.
  static __device__ __noinline__ bool inboxes_are_dirty() {
    return state().spoiled != 0 &&
           (state().spoiled >= state().swept || state().swept == MoeCollective::operation());
  }

  /// For every block of a call that found them dirty, and has succeeded. Every member has therefore
  /// ended the earlier calls, and none pushes in this one.
  static __device__ void sweep_inboxes(const MoeArgs& args) {
    const Group& group = args.collective.group;
#pragma unroll 1
    for (int parity = 0; parity < 2; ++parity) {
      PushSlot& slot = reinterpret_cast<MoeSlot&>(group.slot(group.rank, parity)).push;
      fill_bytes(slot.inbox[0], sizeof slot.inbox, Slot::kFillByte,
                 block() * kMoeThreads + threadIdx.x, args.plan.blocks.value * kMoeThreads);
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

  /// For a data warp. A lane that `is_wanted` gets the payload of a Tagged word that is sure to be
  /// sent.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t await(const std::uint64_t& word,
                                                               bool is_wanted) const {
    std::uint64_t seen = tagged(0);
    DataWarps::wait([&] {
      if (is_wanted) seen = load_sys(word);
      return age(seen) < kStale;
    });
    return static_cast<std::uint32_t>(seen);
  }

  /// For the control warp. Waits for every rank's header and notice, and compares the calls. False
  /// if this one has failed.
  template <bool kCombines>
  [[nodiscard]] __device__ __forceinline__ bool hear() const {
    constexpr int kQuickPolls = 256;
    constexpr int kWords = kCombines ? Notice::kOffsets + 2 : Notice::kWords;
    const Header wanted = collective_.own_header();
    const Header& header = collective_.slot(collective_.rank()).headers[own_peer()];
    std::uint64_t seen[kWords];
    bool has_come = false;
    int polls = 0;
    // NOLINTBEGIN(clang-diagnostic-bitwise-instead-of-logical): a branch costs more than a test
#pragma unroll 1
    do {
      std::uint64_t got[2];
      peek_pair(&header.shape, got);
      const bool is_alike = (got[0] == wanted.shape) & (got[1] == wanted.call);
      has_come =
          __all_sync(kAllLanes, look(seen) & (is_alike | (own_peer() == collective_.rank()))) != 0;
    } while (!has_come & (++polls < kQuickPolls));
    const unsigned ways = keep(seen);

    const auto word = [&](int index) { return fields_of(seen[index]); };
    const int tokens = word(Notice::kTokens).high;
    const bool fits =
        kCombines ? (!has(lane())) | ((tokens == OldHandle::tokens(lane())) &
                                      (((ways ^ word(Notice::kStamp).high) & Ways::kInbox) == 0))
                  : tokens <= args_.op.max_tokens;
    const bool looks_right =
        has_come & fits & (word(Notice::kShape).low == args_.plan.offer.planes) &
        (word(Notice::kShape).high == absent()) & (word(Notice::kStamp).low == OldHandle::stamp()) &
        (word(Notice::kReach).low <= static_cast<std::uint64_t>(args_.arenas.bytes) / kPacketBytes);
    // NOLINTEND(clang-diagnostic-bitwise-instead-of-logical)
    return __all_sync(kAllLanes, looks_right) != 0 || hear_slowly(args_);
  }

  /// The same, for when a peer is late or may be making another call.
  static __device__ __noinline__ bool hear_slowly(const MoeArgs& args) {
    MoeCollective collective = MoeCollective::rejoin(args.collective);
    const Notices notices(args, collective);
    // Ranks that make different calls send odd notices too, so that is reported first.
    collective.check_headers();
    if (__any_sync(kAllLanes, !collective.ok())) return false;
    std::uint64_t seen[Notice::kWords];
    if (!notices.wait([&] { return notices.look(seen); })) return false;
    notices.keep(seen);
    __syncwarp();
    const FaultKind kind = notices.has(lane()) ? compare(args, lane()) : FaultKind::kNone;
    if (kind != FaultKind::kNone)
      refuse_offer(collective, args.op, kind, lane(), {.tokens = of(lane()).tokens()});
    return __all_sync(kAllLanes, collective.ok()) != 0;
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

  /// For the control warp, after the block's last access to its peers' arenas.
  __device__ void finish(bool has_succeeded = true) const {
    if (has(lane()))
      store_sys(slot(lane()).finished[block()][collective_.rank()],
                PushSlot::outcome(MoeCollective::operation(), has_succeeded));
  }

  /// For the control warp. The kernel cannot end until every block of every peer has finished. It
  /// also shows that no peer had left before this block finished, since abandon() takes the word
  /// back.
  template <bool kCombines>
  __device__ __forceinline__ void await_finished() const {
    // The block that has offered the outputs waits for all that store there, and then looks for a
    // failure: their rows may have landed on another block's poison.
    const bool has_offered = !kCombines && block() == args_.plan.blocks.value - 1;
    const int first = has_offered ? 0 : block();
    const std::uint64_t wanted = PushSlot::outcome(MoeCollective::operation(), true);
    const auto word = [&](int of_block) -> const std::uint64_t& {
      return own_slot().finished[of_block][own_peer()];
    };
    wait([&] {
      std::uint64_t differing = 0;
#pragma unroll 1
      for (int at = first; at <= block(); at += 4) {
#pragma unroll
        for (int i = 0; i < (kCombines ? 1 : 4); ++i)
          differing |= load_sys(word(min(at + i, block()))) ^ wanted;
      }
      return differing == 0;
    });
    acquire_after_polling(word(block()));
    if (has_offered && has_failed(*args_.collective.group.gate)) collective_.give_up();
  }

  /// For a block that has failed, before it poisons the outputs. If peers may store into those, it
  /// takes back the notice that lets them, and gives any that has begun the call time to stop.
  __device__ void abandon(bool has_offered_outputs) const {
    constexpr std::uint64_t kMostWaitNs = 200'000'000;
    // A peer that has just read the notice has sent its header, which may still be on its way.
    constexpr std::uint64_t kHeaderWaitNs = 2'000'000;
    if (warp() != kEnvoy || !collective_.has(lane())) return;
    const std::uint64_t operation = MoeCollective::operation();
    fence_system();
    finish(false);
    if (!has_offered_outputs) return;
    store_sys(slot(lane()).messages[collective_.rank()][Notice::kStamp], PushSlot::kNothing);
    fence_system();
    const Pause pause;
    Signature signature{};
#pragma unroll 1
    for (int at = 0; at < args_.plan.blocks.value; ++at) {
      while (!PushSlot::is_outcome_of(load_acquire(own_slot().finished[at][lane()]), operation)) {
        const bool has_begun = ArrivedHeaders{args_.collective.group, operation}(lane(), signature);
        if (pause() >= (has_begun ? kMostWaitNs : kHeaderWaitNs)) return;
      }
    }
  }

 private:
  struct State {
    Notice heard[kMaxRanks];
    unsigned shared_ways;
    int most_tokens;
    std::uint64_t spoiled;  // As in the gate.
    std::uint64_t swept;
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
    if (index == Notice::kStamp)
      word = {OldHandle::stamp(), static_cast<std::uint16_t>(word.high | ways)};
    if (index == Notice::kTokens)
      word.low = HandleHead::make_stamp(MoeCollective::operation(), now_ns());
    return std::uint64_t{word.high} << 32 | word.low;
  }

  /// For the control warp. Polls until all its lanes are `ready()`. False if the call fails first.
  template <class Ready>
  __device__ __forceinline__ bool wait(Ready ready) const {
    return collective_.wait([&] { return __all_sync(kAllLanes, ready()) != 0; }, Lanes::kAll);
  }

  /// Whether the notice that this lane listens to has come.
  template <int kWords>
  __device__ __forceinline__ bool look(std::uint64_t (&seen)[kWords]) const {
    std::uint32_t oldest = 0;
#pragma unroll
    for (int i = 0; i < kWords; i += 2) peek_pair(&heard_word(i), seen + i);
#pragma unroll
    for (const std::uint64_t word : seen) oldest = max(oldest, age(word));
    return oldest < kStale;
  }

  /// For a warp. Shows the block what look() has seen. Returns the Ways of all ranks.
  template <int kWords>
  __device__ __forceinline__ unsigned keep(std::uint64_t (&seen)[kWords]) const {
    acquire_after_polling(heard_word(0));
    if (!has(lane())) seen[Notice::kTokens] = 0;
    if (lane() < kMaxRanks) memcpy(&state().heard[lane()], seen, sizeof seen);
    state().most_tokens = __reduce_max_sync(kAllLanes, fields_of(seen[Notice::kTokens]).high + 0);
    const unsigned ways = __reduce_and_sync(kAllLanes, fields_of(seen[Notice::kStamp]).high + 0U);
    state().shared_ways = ways;
    return ways;
  }

  /// Why a peer's call does not go with this one, or kNone.
  static __device__ FaultKind compare(const MoeArgs& args, int peer) {
    const Group& group = args.collective.group;
    const Fields* words = of(peer).words;
    const Offer offer{.planes = words[Notice::kShape].low,
                      .stamp = words[Notice::kStamp].low,
                      .members = static_cast<std::uint16_t>(~words[Notice::kShape].high),
                      .tokens = of(peer).tokens()};
    const FaultKind kind = compare_offer(args.op, args.plan, group, OldHandle::stamp(),
                                         MoeCollective::members(), offer);
    if (kind != FaultKind::kNone) return kind;
    if (args.op.kind == OpKind::kCombine) {
      // Handles that are alike give the same Ways, unless a rank is sweeping its inboxes.
      const unsigned ways = words[Notice::kStamp].high & Ways::kAll;
      const unsigned own_ways = of(group.rank).words[Notice::kStamp].high;
      if ((ways != 0 && offer.tokens != OldHandle::tokens(peer)) ||
          (!group.elastic && ((ways ^ own_ways) & Ways::kInbox) != 0))
        return FaultKind::kStaleHandle;
    }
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
