// How a block that pulls keeps step with the same block of every rank.
//
// A block goes in steps, with one barrier each. In a step its warps take pieces of work as they
// come free: of the wave that it pulls, and of a later one that it stages. Some first plan the next
// step. The last warp, the envoy, tells the peers how far the block has come and waits for their
// word.
#pragma once

#include <cstdint>

#include "kernels/moe/block.cuh"

namespace commd::gpu {

class Link {
 public:
  /// A barrier must follow.
  static __device__ void prepare() {
    if (threadIdx.x == 0) state().next_piece = 0;
  }

  __device__ Link(const MoeArgs& args, MoeCollective& collective, Half half)
      : args_(args), collective_(collective), half_(half) {}

  /// For a block that has failed, and so will not stay while peers read its input; see part().
  static __device__ void withdraw(const MoeCollective& collective) {
    if (is_envoy() && collective.has(lane())) {
      Signal& signal = slot_of(collective, lane()).signals[block()][collective.rank()];
      store_before_loads(signal.staged, std::uint64_t{0});
    }
  }

  static __device__ bool is_envoy() { return warp() == kEnvoy; }
  static __device__ const Source& source(int peer) { return state().sources[peer]; }

  [[nodiscard]] __device__ Half half() const { return half_; }
  [[nodiscard]] __device__ MoeCollective& collective() const { return collective_; }
  [[nodiscard]] __device__ const Group& group() const { return args_.collective.group; }
  /// Names a new handle, once the offers have been heard.
  static __device__ std::uint32_t new_stamp() {
    return source(__ffs(static_cast<int>(MoeCollective::members())) - 1).new_stamp;
  }

  template <class T>
  [[nodiscard]] __device__ T* in_slot(int owner, std::int64_t offset) const {
    return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(&collective_.slot(owner)) + offset);
  }
  [[nodiscard]] __device__ Signal& from(int peer, int of_block = block()) const {
    return slot_of(collective_, collective_.rank()).signals[of_block][peer];
  }

  /// For the envoy: makes the offers, before anything has been staged.
  __device__ void announce(int own_waves, std::uint32_t largest = 0) const {
    const std::uint32_t new_stamp =
        __shfl_sync(kAllLanes, HandleHead::make_stamp(MoeCollective::operation(), now_ns()), 0);
    if (collective_.has(lane())) {
      Offer made = args_.plan.offer_to(lane());
      made.stamp = OldHandle::stamp();
      made.members = MoeCollective::members();
      made.largest = largest;
      made.new_stamp = new_stamp;
      to(lane()).offer = made;
    }
    publish(0, own_waves);
  }

  /// For the envoy. Releases all that the block did before its last barrier. `waves` is how many it
  /// has to stage.
  __device__ void publish(int staged, int waves, int pulled = 0) const {
    __syncwarp();
    fence_release();
    if (!collective_.has(lane())) return;
    store_sys(to(lane()).staged, progress(staged >= waves ? Progress::kAll : staged));
    store_sys(to(lane()).pulled, progress(pulled));
  }

  /// Ends a send. In a whole call, stream() tells the peers of the first waves.
  __device__ bool finish_send(int own_waves) const {
    if (half_ == Half::kWhole) return true;
    if (collective_.sync() && is_envoy()) publish(args_.plan.first_waves, own_waves);
    return collective_.ok();
  }

  /// Returns how far `word` had come.
  __device__ __forceinline__ int await(const std::uint64_t& word, int waves) {
    const std::uint64_t wanted = progress(waves);
    std::uint64_t seen = 0;
    collective_.wait([&] { return Progress::has_reached(seen = load_acquire(word), wanted); });
    return static_cast<int>(seen & Progress::kAll);
  }

  /// For a warp. Waits for the offers of `peer`'s `blocks`. Returns the ranks that some of them, in
  /// this lane, take to be members and this block does not, or the reverse.
  __device__ __forceinline__ RankSet await_blocks(int peer, int blocks) {
#pragma unroll 1
    for (int other = lane(); other < blocks; other += kWarpSize) await(from(peer, other).staged, 0);
    __syncwarp();
    RankSet differing = 0;
    if (group().elastic) {
#pragma unroll
      for (int other = lane(); other < kMaxMoeBlocks; other += kWarpSize) {
        if (other < blocks)
          differing |= load_sys(from(peer, other).offer.members) ^ MoeCollective::members();
      }
    }
    return differing;
  }

  /// Waits for every rank, and fills in source(). False for the whole block if it has failed.
  /// `meanwhile()` is for the warps other than the envoy.
  template <class Meanwhile>
  __device__ __forceinline__ bool hear_offers(Meanwhile meanwhile) {
    collective_.check_headers();
    FaultKind kind = FaultKind::kNone;
    Offer offer{};
    if (!is_envoy()) {
      meanwhile();
    } else if (collective_.has(lane())) {
      heard_ = await(from(lane()).staged, 0);
      offer = from(lane()).read_offer();
      kind = follow_offer(args_.op, args_.plan, args_.collective.group, args_.arenas,
                          collective_.slot(lane()), lane(), block(), OldHandle::stamp(),
                          MoeCollective::members(), offer, state().sources[lane()]);
    } else if (lane() < collective_.world_size()) {
      state().sources[lane()] = Source::none();
    }
    // Ranks that make different calls make odd offers too, so that is reported first.
    if (!collective_.sync()) return false;
    if (kind != FaultKind::kNone) refuse_offer(collective_, args_.op, kind, lane(), offer);
    return collective_.sync();
  }

  /// Every warp calls this, once between two barriers. One of them does `work(piece)` for each
  /// piece. The envoy takes none, since every step waits for its fence and its polls.
  template <class Work>
  __device__ __forceinline__ void share_pieces(int count, Work work) {
    while (!is_envoy()) {
      const int taken = lane() == 0 ? atomicAdd(&state().next_piece, 1) : 0;
      const int piece = __shfl_sync(kAllLanes, taken, 0) - first_piece_;
      if (piece >= count) break;
      work(piece);
    }
    first_piece_ += count + kEnvoy;  // Each of the others has drawn one too many.
  }

  /// Pulls `waves` waves, and stages those of its `own_waves` that were not staged at first. Unless
  /// it is `paced`, no rank has any of those.
  ///
  /// A wave is staged two steps before it is pulled and its place is reused two steps after, so a
  /// peer's word has a whole step to arrive.
  template <class Steps>
  __device__ __forceinline__ void stream(Steps& steps, int waves, int own_waves, bool paced) {
    const MoePlan& plan = args_.plan;
    const auto stages = [&](int wave) { return wave >= plan.first_waves && wave < own_waves; };
    collective_.release_dependents();
#pragma unroll 1
    for (int wave = -1; wave < waves; ++wave) {
      const int ahead = wave + kLeadWaves;
      const bool has_next = wave + 1 < waves;
      const bool has_news = wave < 0 ? half_ == Half::kWhole && own_waves > 0 : paced && has_next;
      if (is_envoy() && has_news) publish(max(ahead, plan.first_waves), own_waves, max(wave, 0));
      if (has_next) steps.plan_pull(wave + 1);
      if (stages(ahead + 1)) steps.plan_stage(ahead + 1);
      const int staged_pieces = stages(ahead) ? steps.stage_pieces(ahead) : 0;
      share_pieces(staged_pieces + (wave < 0 ? 0 : steps.pull_pieces(wave)), [&](int piece) {
        piece < staged_pieces ? steps.stage(ahead, piece) : steps.pull(wave, piece - staged_pieces);
      });
      if (is_envoy() && has_next) {
        const int replaced = stages(ahead + 1) ? ahead + 1 - plan.ring_waves : -1;
        await_step(wave + 2, replaced + 1);
      }
      if (!collective_.sync()) return;
    }
  }

  /// For when some rank's rows were read where its caller left them. That rank stays until all have
  /// read them, and each of those checks that it did stay.
  __device__ void part() {
    if (!is_envoy()) return;
    publish(0, 0, Progress::kAll);
    if (!collective_.has(lane())) return;
    await(from(lane()).staged, 0);
    if (args_.plan.is_in_place() || source(lane()).is_in_place())
      await(from(lane()).pulled, Progress::kAll);
  }

 private:
  struct State {
    Source sources[kMaxRanks];
    int next_piece;
  };

  static __device__ State& state() {
    __shared__ State block_state;
    return block_state;
  }

  static __device__ std::uint64_t progress(int waves) {
    return Progress::make(MoeCollective::operation(), waves);
  }

  /// For the envoy. Half of its lanes wait until their rank has `staged` so many waves, and the
  /// others until it has `pulled` so many.
  __device__ __forceinline__ void await_step(int staged, int pulled) {
    static_assert(2 * kMaxRanks == kWarpSize);
    const int peer = lane() % kMaxRanks;
    const bool for_staged = lane() < kMaxRanks;
    const int wanted = for_staged ? staged : pulled;
    if (collective_.has(peer) && heard_ < wanted)
      heard_ = await(for_staged ? from(peer).staged : from(peer).pulled, wanted);
  }

  [[nodiscard]] __device__ Signal& to(int peer) const {
    return slot_of(collective_, peer).signals[block()][collective_.rank()];
  }

  const MoeArgs& args_;
  MoeCollective& collective_;
  Half half_;
  int first_piece_ = 0;
  int heard_ = 0;  // How far the word that the lane polls in await_step() has come at least.
};

}  // namespace commd::gpu
