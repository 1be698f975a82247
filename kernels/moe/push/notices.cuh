// How the blocks of a call agree on a transport, and learn when a peer is done with their arena.
#pragma once

#include <cstdint>

#include "kernels/moe/block.cuh"

namespace commd::gpu {

class Notices {
 public:
  /// Warp 0 reads the headers, and those before this one the notices.
  static constexpr int kFirstFreeWarp = 1 + kMaxRanks * Notice::kWords / kWarpSize;

  /// Comes before the Collective, whose barrier it needs.
  static __device__ void prepare(const MoeArgs& args) {
    const Group& group = args.collective.group;
    if (warp() != kEnvoy - 1) return;
    if (lane() < Notice::kWords) state().own.words[lane()] = args.plan.push.notice.words[lane()];
    if (lane() != 0) return;
    state().now_ns = now_ns();
    state().spoiled = group.elastic ? load_sys(group.gate->spoiled) : 0;
    state().swept = group.elastic ? load_sys(group.gate->swept) : 0;
  }

  __device__ Notices(const MoeArgs& args, MoeCollective& collective)
      : args_(args), collective_(collective) {}

  [[nodiscard]] __device__ MoeCollective& collective() const { return collective_; }
  [[nodiscard]] __device__ PushSlot& slot(int owner) const {
    return slot_of(collective_, owner).push;
  }
  [[nodiscard]] __device__ PushSlot& own_slot() const { return slot(collective_.rank()); }

  /// Whether a spoiled operation may have left rows in the inboxes.
  static __device__ bool inboxes_are_dirty() {
    return state().spoiled != 0 &&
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

  /// Every operation does this, so that no word gets as old as its tag's range. For the same reason
  /// it erases one of the choices beyond the call's `choices`, in turn.
  __device__ void send(unsigned ways, int choices) const {
    const int peer = static_cast<int>(threadIdx.x) / Notice::kWords;
    const int index = static_cast<int>(threadIdx.x) % Notice::kWords;
    if (block() != args_.plan.blocks.value - 1 || warp() * 2 >= collective_.world_size()) return;
    const std::uint64_t operation = MoeCollective::operation();
    std::uint64_t word = state().own.words[index];
    if (index == Notice::kCall) word = Notice::call(args_.op.tokens, MoeCollective::members(), ways);
    if (index == Notice::kStamp) word = OldHandle::stamp();
    if (index == Notice::kNewStamp) word = HandleHead::make_stamp(operation, state().now_ns);
    if (!collective_.has(peer)) return;
    store_sys(slot(peer).notices[collective_.rank()].words[index], Tagged::make(operation, word));
    const auto stale = static_cast<int>(operation / 2 % kMaxPushChoices);
    if (index == 0 && stale >= choices)
      store_sys(slot(peer).choices[collective_.rank()][stale], PushSlot::kNothing);
  }

  /// Sends every member `count` choices. `make(index, payload)` is false for one that it refuses,
  /// so that no peer can finish the call either.
  template <class Make>
  __device__ __forceinline__ void send_choices(int count, Make make) const {
#pragma unroll 1
    for (int index = static_cast<int>(threadIdx.x);
         index < count && block() < collective_.world_size(); index += kMoeThreads) {
      std::uint64_t payload = 0;
      if (!make(index, payload)) continue;
#pragma unroll 1
      for (int peer = block(); peer < collective_.world_size(); peer += args_.plan.blocks.value) {
        if (collective_.has(peer))
          store_sys(slot(peer).choices[collective_.rank()][index],
                    Tagged::make(MoeCollective::operation(), payload));
      }
    }
  }

  /// The payload of a Tagged word that is sure to be sent. `seen` is what an earlier load gave.
  [[nodiscard]] __device__ __forceinline__ std::uint64_t await(
      const std::uint64_t& word, std::uint64_t seen = PushSlot::kNothing) const {
    const auto has_come = [&] { return PushSlot::has_come(seen, MoeCollective::operation()); };
    collective_.wait([&] {
      if (!has_come()) seen = load_sys(word);
      return together(has_come());
    });
    return has_come() ? Tagged::payload(seen) : 0;
  }

  /// Whether all notices come within some microseconds. The same for the whole block.
  [[nodiscard]] __device__ bool come_soon() const {
    constexpr int kMostPolls = 64;
    if (warp() == 0) {
      bool has_come = !collective_.has(lane());
#pragma unroll 1
      for (int polls = 0; polls < kMostPolls && !has_come; ++polls)
        has_come = PushSlot::has_come(load_sys(own_slot().notices[lane()].words[Notice::kCall]),
                                      MoeCollective::operation());
      state().came_soon = __all_sync(kAllLanes, has_come);
    }
    return collective_.sync() && state().came_soon;
  }

  /// Waits for every rank's header and notice, and compares the calls. False for the whole block if
  /// it has failed. `meanwhile()` is for the warps from kFirstFreeWarp on.
  template <class Meanwhile>
  __device__ __forceinline__ bool hear(Meanwhile meanwhile) const {
    collective_.check_headers();
    const int peer = static_cast<int>(threadIdx.x) / Notice::kWords - 2;
    const int index = static_cast<int>(threadIdx.x) % Notice::kWords;
    if (warp() >= kFirstFreeWarp) {
      meanwhile();
    } else if (peer >= 0 && collective_.has(peer)) {
      const std::uint64_t& word = own_slot().notices[peer].words[index];
      state().heard[peer].words[index] = await(word);
      acquire_after_polling(word);
    } else if (peer >= 0) {
      state().heard[peer].words[index] = index == Notice::kCall ? Notice::call(0, 0, Ways::kAll) : 0;
    }
    // Ranks that make different calls send odd notices too, so that is reported first.
    if (!collective_.sync()) return false;
    const bool is_member = collective_.has(lane());
    const FaultKind kind = is_member ? compare(lane()) : FaultKind::kNone;
    if (kind != FaultKind::kNone && warp() == 0)
      refuse_offer(collective_, args_.op, kind, lane(), {.tokens = of(lane()).tokens()});
    return __all_sync(kAllLanes, kind == FaultKind::kNone) != 0;
  }

  // These follow hear(). A rank that is no member has no tokens.

  static __device__ const Notice& of(int peer) { return state().heard[peer]; }
  /// All lanes ask together.
  static __device__ Transport transport() {
    return Ways::choose(
        __reduce_and_sync(kAllLanes, Notice::ways_of(of(lane() % kMaxRanks).words[Notice::kCall])));
  }
  static __device__ std::uint32_t new_stamp() {
    return of(__ffs(static_cast<int>(MoeCollective::members())) - 1).words[Notice::kNewStamp];
  }
  [[nodiscard]] __device__ std::byte* in_arena(int peer, int plane) const {
    return args_.arenas.bases[peer] + of(peer).words[Notice::kOffsets + plane];
  }

  /// For the envoy, a barrier after the block's last access to its peers' arenas.
  __device__ void finish(bool has_succeeded = true) const {
    if (collective_.has(lane()))
      store_sys(slot(lane()).finished[block()][collective_.rank()],
                PushSlot::outcome(MoeCollective::operation(), has_succeeded));
  }

  /// For the envoy. The kernel cannot end until every block of every peer has finished. It also
  /// shows that no peer had left before this block finished, since abandon() takes the word back.
  __device__ void await_finished() const {
    if (!collective_.has(lane())) return;
    const std::uint64_t wanted = PushSlot::outcome(MoeCollective::operation(), true);
    const std::uint64_t& word = own_slot().finished[block()][lane()];
    collective_.wait([&] { return together(load_acquire(word) == wanted); });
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
      store_sys(slot(lane()).notices[collective_.rank()].words[Notice::kCall],
                PushSlot::kNothing);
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
  struct State {
    Notice own;
    Notice heard[kMaxRanks];
    std::uint64_t spoiled;  // As in the gate.
    std::uint64_t swept;
    std::uint64_t now_ns;
    bool came_soon;
  };

  static __device__ State& state() {
    __shared__ State block_state;
    return block_state;
  }

  [[nodiscard]] __device__ FaultKind compare(int peer) const {
    const Group& group = args_.collective.group;
    const Notice& notice = of(peer);
    const FaultKind kind = compare_offer(args_.op, args_.plan, group, OldHandle::stamp(),
                                         MoeCollective::members(),
                                         {.planes = static_cast<std::uint32_t>(notice.words[Notice::kPlanes]),
                                          .stamp = static_cast<std::uint32_t>(notice.words[Notice::kStamp]),
                                          .members = notice.members(),
                                          .tokens = notice.tokens()});
    if (kind != FaultKind::kNone) return kind;
    if (args_.op.kind == OpKind::kCombine && notice.tokens() != OldHandle::tokens(peer))
      return FaultKind::kStaleHandle;
    return is_mapped(0, static_cast<std::int64_t>(notice.words[Notice::kArenaBytes]),
                     args_.arenas.bytes, group.status->ranks[group.rank].mapped_arena_bytes)
               ? FaultKind::kNone
               : FaultKind::kBadOffer;
  }

  const MoeArgs& args_;
  MoeCollective& collective_;
};

}  // namespace commd::gpu
