// How the blocks of all ranks' lingering kernels agree on whether there is a next operation.
//
// One warp of each rank votes, once for each operation: yes if its worker has posted what the
// terms allow, and no if it posted anything else, or nothing in time. An operation runs only if all
// say yes. So as with a launch, no rank begins before all have posted.
#pragma once

#include "daemon/executor/persistent/post_template.h"
#include "kernels/core/collective.cuh"

namespace commd::gpu {

class NextOpVote {
  using Template = daemon::PostTemplate;

 public:
  __device__ NextOpVote(const CollectiveArgs& args, const Template& expected, bool votes)
      : args_(args), expected_(expected), votes_(votes) {
    if (threadIdx.x != 0) return;
    state().begun = 1;
    state().start_ns = now_ns();
  }

  /// For a whole block that has left `round` with success. True if the next operation is to run.
  __device__ __forceinline__ bool admit_next(Collective& collective) const {
    if (threadIdx.x < kWarpSize) {
      __syncwarp();
      const std::uint64_t next = Collective::operation() + 1;
      if (votes_) vote(args_, expected_, next);
      count_votes(args_, next);
    }
    collective.sync();
    return state().carried;
  }

  /// Of the operation that admit_next() let in, in the order of for_each_operand().
  [[nodiscard]] __device__ std::byte* operand(int index) const {
    const std::uint32_t packet = state().operands[index];
    return packet == Template::kNoOperand
               ? nullptr
               : expected_.staging + std::uint64_t{packet} * kPacketBytes;
  }

  __device__ void leave() const {
    if (votes_ && threadIdx.x == 0)
      store_sys(expected_.page->begun[args_.group.rank], state().begun);
  }

 private:
  struct State {
    std::uint64_t start_ns;
    std::uint32_t operands[kPlainOperands];
    std::uint32_t begun;  // Counts an operation until a vote against it has been seen.
    bool carried;
  };

  static constexpr std::uint32_t kYes = 1;
  static constexpr std::uint32_t kNo = 0;
  static constexpr int kFirstOperand = Mailbox::kHeaderWords;
  static_assert(kMaxRanks + kPlainOperands <= Slot::kBallotWords);

  static __device__ State& state() {
    __shared__ State block_state;
    return block_state;
  }
  static __device__ int lane() { return static_cast<int>(threadIdx.x); }

  /// A ballot has a word from each rank, and then the rank's own operands.
  static __device__ std::uint64_t entry(std::uint64_t operation, std::uint32_t value) {
    return operation << 32 | value;
  }
  static __device__ bool is_of(std::uint64_t operation, std::uint64_t word) {
    return word >> 32 == static_cast<std::uint32_t>(operation);
  }

  static __device__ __noinline__ void vote(const CollectiveArgs& args, const Template& expected,
                                           std::uint64_t next) {
    const Group& group = args.group;
    const std::uint32_t match = await_post(args, expected, next);
    const bool yes = __all_sync(~0U, match != Template::kRefused);
    // Passes on the worker's operands to this rank's blocks.
    fence_release_on_device();
    if (lane() < group.world_size)
      store_sys(group.slot(lane(), next).ballot[group.rank], entry(next, yes ? kYes : kNo));
    if (lane() >= kFirstOperand && lane() < kFirstOperand + kPlainOperands) {
      store_sys(group.slot(group.rank, next).ballot[kMaxRanks + lane() - kFirstOperand],
                entry(next, match));
    }
  }

  /// Returns Template::judge() of the lane's word, or a refusal if it is time to go.
  static __device__ std::uint32_t await_post(const CollectiveArgs& args, const Template& expected,
                                             std::uint64_t next) {
    constexpr std::uint64_t kLookIntervalNs = 10'000;  // A look crosses PCIe.
    const Group& group = args.group;
    const auto is_recalled = [&] { return load_sys(expected.page->recalled) != 0; };
    bool stops = is_recalled() || now_ns() - state().start_ns >= expected.life_ns;

    // This stands in for the end of a kernel: the vote releases the erasures of all the rank's
    // blocks to the peers. Each of those blocks has a deadline of its own.
    const std::uint64_t all_exits = (next - 1) * GateState::kOperation;
    for (bool left = false; !__any_sync(~0U, stops) && !left;) {
      left = __all_sync(~0U, load_sys(group.gate->exits) == all_exits) != 0;
      stops = has_failed(*group.gate);
    }
    if (group.multicast != nullptr) {
      fence_release_on_device();  // Acquires the exits.
      fence_aliases();
    }
    fence_release();

    const std::uint64_t number = expected.operation + state().begun;
    const bool reads_post = lane() < Gate::kPostedWords;
    const int peer = lane() - kMaxRanks;
    const bool reads_vote = peer >= 0 && peer < group.world_size;
    const std::uint64_t* word = reads_vote ? &group.slot(group.rank, next).ballot[peer]
                                           : expected.posted + (reads_post ? lane() : 0);
    const std::uint64_t idle_since_ns = now_ns();
    for (std::uint64_t looked_ns = idle_since_ns; !__any_sync(~0U, stops);) {
      const std::uint64_t seen = load_sys(*word);
      if (__all_sync(~0U, !reads_post || Tagged::lead(seen, number) == 0))
        return reads_post ? expected.judge(lane(), Tagged::payload(seen)) : Template::kNoOperand;
      const std::uint64_t now = now_ns();
      stops = (reads_vote && seen == entry(next, kNo)) || now - idle_since_ns > expected.idle_ns;
      if (now - looked_ns < kLookIntervalNs) continue;
      looked_ns = now;
      stops |= is_recalled();
    }
    return Template::kRefused;
  }

  /// Every rank votes in time unless it has failed, which ends this wait too.
  static __device__ __noinline__ void count_votes(const CollectiveArgs& args, std::uint64_t next) {
    const Group& group = args.group;
    const std::uint64_t* ballot = group.slot(group.rank, next).ballot;
    const bool reads_vote = lane() < group.world_size;
    const bool reads_operand = lane() >= kMaxRanks && lane() < kMaxRanks + kPlainOperands;
    const std::uint64_t* word = ballot + (reads_vote || reads_operand ? lane() : 0);
    const std::uint64_t start_ns = now_ns();
    std::uint64_t seen = 0;
    bool refused = false;
    const bool counted = spin_until(
        [&] {
          seen = load_sys(*word);
          refused = __any_sync(~0U, reads_vote && seen == entry(next, kNo));
          return refused || __all_sync(~0U, is_of(next, seen));
        },
        [&](unsigned) {
          const Waiter self{group.rank, group.world_size, next, args.signature};
          const auto has_voted = [&](int peer, Signature&) {
            return is_of(next, load_sys(ballot[peer]));
          };
          return __all_sync(~0U, lane() != 0 || may_keep_waiting(*group.gate, *group.status, self,
                                                                 start_ns, has_voted)) != 0;
        });
    // Only now, since each acquire empties the L1 that other kernels share.
    acquire_after_polling(*word);
    if (reads_operand) state().operands[lane() - kMaxRanks] = static_cast<std::uint32_t>(seen);
    if (lane() != 0) return;
    state().carried = counted && !refused;
    if (!refused) ++state().begun;
  }

  const CollectiveArgs& args_;
  const Template& expected_;
  const bool votes_;
};

}  // namespace commd::gpu
