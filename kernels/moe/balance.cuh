#pragma once

#include "kernels/moe/balance.h"
#include "kernels/moe/link.cuh"
#include "kernels/moe/outputs.h"

namespace commd::gpu {

/// A block's part of planning a balanced dispatch. Each warp numbers the choices in a run of tokens
/// by expert. All blocks of all ranks then trade their counts, and each choice becomes a group.
class Balance {
 public:
  static __device__ void prepare(const MoeArgs& /*args*/) {
    for (int i = static_cast<int>(threadIdx.x); i < kCounters; i += kMoeThreads)
      state().counts[i] = 0;
  }

  __device__ Balance(const MoeArgs& args, Link& link)
      : op_(args.op),
        plan_(args.plan),
        link_(link),
        own_(op_.tokens, block(), plan_.blocks, 0),
        runs_(min(kEnvoy + 1, kCounters / op_.experts)) {}

  __device__ __forceinline__ bool send() {
    if (warp() < runs_) number_choices();
    if (!link_.collective().sync()) return false;
    for (int expert = static_cast<int>(threadIdx.x); expert < op_.experts; expert += kMoeThreads) {
      int total = 0;
      for (int run = 0; run < runs_; ++run) {
        std::uint16_t& count = state().counts[run * op_.experts + expert];
        const int own = count;
        count = static_cast<std::uint16_t>(total);
        total += own;
      }
      for (int peer = 0; peer < op_.world_size; ++peer) {
        if (link_.collective().has(peer)) counts_in(peer, op_.rank, block())[expert] = total;
      }
    }
    if (!link_.collective().sync()) return false;
    if (Link::is_envoy()) link_.announce(0);
    return true;
  }

  __device__ __forceinline__ void receive() {
    const auto await_counts = [&] {
      if (link_.collective().has(warp()) && link_.await_blocks(warp(), plan_.blocks.value) != 0)
        link_.collective().spoil();
    };
    if (!link_.hear_offers(await_counts)) return;
    // The plan starts on the first warps.
    for (int expert = kMoeThreads - 1 - static_cast<int>(threadIdx.x); expert < op_.experts;
         expert += kMoeThreads) {
      const int before = sum_blocks(op_.rank, expert, block());
      for (int run = 0; run < runs_; ++run) state().counts[run * op_.experts + expert] += before;
    }
    state().balance.make(
        Warps{link_.collective()}, op_, plan_, MoeCollective::members(),
        [&](int source, int expert) { return sum_blocks(source, expert, plan_.blocks.value); });
    if (Link::is_envoy()) return block() == 0 ? report() : void();
    std::int32_t* ids = op_.as<std::int32_t>(MoeOp::kHandle) + plan_.handle.own_ids;
    const int choices = (own_.first + own_.count) * op_.top_k;
    constexpr int kThreads = kEnvoy * kWarpSize;
#pragma unroll 1
    for (int first = own_.first * op_.top_k + static_cast<int>(threadIdx.x); first < choices;
         first += kBatch * kThreads) {
      std::int32_t words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        words[i] = first + i * kThreads < choices ? table()[first + i * kThreads] : -1;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kThreads < choices) ids[first + i * kThreads] = group_of(words[i]);
      }
    }
  }

 private:
  static constexpr int kCounters = 8 * kMaxBalancedExperts;
  /// How many loads a thread has in flight.
  static constexpr int kBatch = 8;
  // A numbered choice is its expert, its run and its number in that run.
  static constexpr int kRunShift = 10;
  static constexpr int kNumberShift = 15;

  struct State {
    BalancePlan balance;
    std::uint16_t counts[kCounters];  // [run][expert], and then those of the runs before.
  };

  struct Warps {
    MoeCollective& collective;

    static __device__ int threads() { return warp(); }
    static __device__ int groups() { return kEnvoy + 1; }
    static __device__ int lane() { return gpu::lane(); }
    static __device__ int lanes() { return kWarpSize; }
    __device__ void sync() const { collective.sync(); }
    static __device__ void sync_group() { __syncwarp(); }
    static __device__ unsigned most(unsigned value) { return __reduce_max_sync(kAllLanes, value); }
    static __device__ int sum(int value) {
      return static_cast<int>(__reduce_add_sync(kAllLanes, value));
    }
    static __device__ int sum_so_far(int value) { return sum_up_to_lane(value); }
  };

  static __device__ State& state() { return scratch<State>(); }

  [[nodiscard]] __device__ std::int32_t* table() const {
    return link_.in_slot<std::int32_t>(op_.rank, plan_.offer.table_offset);
  }
  [[nodiscard]] __device__ std::int32_t* counts_in(int owner, int source, int of_block) const {
    return link_.in_slot<MoeSlot>(owner, 0)->counts + source * plan_.counts_stride +
           of_block * op_.experts;
  }
  /// The tokens for `expert` in the first `blocks` of `source`.
  [[nodiscard]] __device__ int sum_blocks(int source, int expert, int blocks) const {
    unsigned total = 0;
#pragma unroll
    for (int other = 0; other < kBalanceBlocks; ++other)
      total += other < blocks ? load_sys(counts_in(op_.rank, source, other)[expert]) : 0;
    return static_cast<int>(total);
  }

  /// Like __match_any_sync(), whose time grows with the number of different values.
  static __device__ unsigned lanes_with(int expert) {
    unsigned same = __ballot_sync(kAllLanes, expert >= 0);
#pragma unroll
    for (int bit = 1; bit < kMaxBalancedExperts; bit *= 2) {
      const unsigned set = __ballot_sync(kAllLanes, (expert & bit) != 0);
      same &= (expert & bit) != 0 ? set : ~set;
    }
    return same;
  }

  /// The warp takes as many whole tokens at a time as it has lanes for.
  __device__ __forceinline__ void number_choices() const {
    const int width = kWarpSize / op_.top_k * op_.top_k;
    const unsigned token_lanes = (~0U >> (kWarpSize - op_.top_k))
                                 << min(lane() / op_.top_k * op_.top_k, kWarpSize - 1);
    const int run_tokens = ceil_div(own_.count, runs_);
    const int begin = (own_.first + warp() * run_tokens) * op_.top_k;
    const int end = (own_.first + min((warp() + 1) * run_tokens, own_.count)) * op_.top_k;
    std::uint16_t* counts = state().counts + warp() * op_.experts;
#pragma unroll 1
    for (int first = begin; first < end; first += kBatch * width) {
      const auto index_of = [&](int i) {
        return lane() < width ? first + i * width + lane() : end;
      };
      std::int64_t seen[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        seen[i] = index_of(i) < end ? plan_.ids.load(index_of(i)) : ExpertIds::kNone;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        int expert = plan_.ids.place(seen[i]);
        if (expert == ExpertIds::kBad)
          link_.collective().refuse(FaultKind::kBadExpert, only(op_.rank), index_of(i) / op_.top_k,
                                    seen[i]);
        expert = if_present(op_, plan_, link_.group(), MoeCollective::members(), expert);
        // A token that names an expert twice has one row there.
        const unsigned sharers = lanes_with(expert);
        const unsigned leaders =
            sharers & __ballot_sync(kAllLanes, place_among(sharers & token_lanes) == 0);
        const int earlier = expert < 0 ? 0 : counts[expert];
        __syncwarp();
        if (expert >= 0 && place_among(sharers) == 0)
          counts[expert] = static_cast<std::uint16_t>(earlier + __popc(leaders));
        __syncwarp();
        const int number = earlier + place_among(leaders & ~token_lanes);
        if (index_of(i) < end)
          table()[index_of(i)] =
              expert < 0 ? -1 : number << kNumberShift | warp() << kRunShift | expert;
      }
    }
  }

  [[nodiscard]] __device__ int group_of(std::int32_t word) const {
    const int expert = word % kMaxBalancedExperts;
    const int run = (word >> kRunShift) % kWarpSize;
    if (word < 0 || expert >= op_.experts || run >= runs_) return ExpertIds::kNone;
    return state().balance.group_of(
        op_, plan_, expert, state().counts[run * op_.experts + expert] + (word >> kNumberShift));
  }

  __device__ void report() const {
    const BalancePlan& balance = state().balance;
    const int rows = balance.describe(Warps{link_.collective()}, op_, plan_);
    for (int local = lane(); local < plan_.local_experts; local += kWarpSize)
      note_tokens(op_, plan_, link_.group(), local, balance.total(plan_.first_expert + local));
    if (lane() != 0) return;
    if (rows > op_.rows)
      return link_.collective().refuse(FaultKind::kTooManyRows, only(op_.rank), rows, op_.rows);
    *op_.as<HandleHead>(MoeOp::kHandle) = {Link::new_stamp(), plan_.seal, rows,
                                           MoeCollective::members()};
  }

  const MoeOp& op_;
  const MoePlan& plan_;
  Link& link_;
  Chunk own_;
  int runs_;
};

}  // namespace commd::gpu
