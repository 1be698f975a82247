// One operation as a thread block sees it: entering through the gate, waiting for peers, comparing
// calls and leaving.
#pragma once

#include <cstdint>

#include "kernels/core/collective_args.h"
#include "kernels/core/dependent_launch.cuh"
#include "kernels/core/packet.cuh"
#include "kernels/core/rank_mask.cuh"

namespace commd::gpu {

/// A kernel may read nothing before this.
__device__ inline void take_turn(const CollectiveArgs& args) {
  wait_for_earlier_kernels();
  if (args.release == Release::kAtStart) release_later_kernels();
}

/// A block that has been through a round before may have split warps; see BasicCollective::sync().
enum class Stay : std::uint8_t { kOneOperation, kManyOperations };

/// Which lanes of a warp are in a wait. If all are, they give it up together too.
enum class Lanes : std::uint8_t { kAny, kAll };

/// With `kMaskable`, some ranks may be no members; see rank_mask.cuh.
template <bool kMaskable>
class BasicCollective {
 public:
  /// A launch id counts 1 in its low bits and names its launch in the rest.
  static constexpr std::uint64_t kBlockCountMask = 0xFFFF;

  /// The whole block enters together.
  __device__ explicit BasicCollective(const CollectiveArgs& args, Stay stay = Stay::kOneOperation)
      : BasicCollective(args, Half::kWhole, [] {}, stay) {}

  /// Every thread does `meanwhile()` before the barrier at which the gate's answer is shared.
  template <class Meanwhile>
  __device__ __forceinline__ BasicCollective(const CollectiveArgs& args, Half half,
                                             Meanwhile meanwhile, Stay stay = Stay::kOneOperation)
      : args_(args) {
    // Another test of thread() == 0 would be kept, and spilled, for the end of a large kernel.
    if (kMaskable ? thread() < kWarpSize && lane_id() == 0 : thread() == 0) enter(args, half);
    meanwhile();
    if (stay == Stay::kOneOperation) {
      __syncthreads();
    } else {
      sync();
    }
    failed_ = state().gate_state.failed();
    find_slots();
  }

  /// For a function that is not inlined, in a block that has entered. It has its own ok().
  static __device__ BasicCollective rejoin(const CollectiveArgs& args) { return {args, nullptr}; }

  // The MoE kernels' blocks and grids have one dimension.
  static __device__ unsigned thread() {
    return kMaskable ? threadIdx.x : threadIdx.y * blockDim.x + threadIdx.x;
  }
  static __device__ unsigned block() {
    return kMaskable ? blockIdx.x : blockIdx.y * gridDim.x + blockIdx.x;
  }
  [[nodiscard]] __device__ int rank() const { return args_.group.rank; }
  [[nodiscard]] __device__ int world_size() const { return args_.group.world_size; }
  [[nodiscard]] static __device__ RankSet members() { return state().members; }
  /// `peer` is below 32.
  [[nodiscard]] __device__ bool has(int peer) const {
    return kMaskable ? includes(members(), peer) : peer < world_size();
  }
  /// This thread's view. It is the block's only after the constructor and sync().
  [[nodiscard]] __device__ bool ok() const { return !failed_; }

  [[nodiscard]] static __device__ bool has_entered() { return !state().gate_state.failed(); }

  [[nodiscard]] static __device__ std::uint64_t operation() {
    return state().gate_state.operation();
  }

  [[nodiscard]] __device__ Slot& slot(int owner) const {
    constexpr auto kRankBytes = static_cast<std::uint32_t>(Group::slot_offset(1, 0));
    return *reinterpret_cast<Slot*>(slots_ +
                                    std::uint64_t{kRankBytes} * static_cast<unsigned>(owner));
  }
  [[nodiscard]] __device__ Packet* packets(int owner) const {
    return reinterpret_cast<Packet*>(slot(owner).payload());
  }

  /// Null without multicast.
  [[nodiscard]] __device__ Packet* packets_of_all() const {
    const Group& group = args_.group;
    if (group.multicast == nullptr) return nullptr;
    return reinterpret_cast<Packet*>(group.multicast + (slots_ - group.slots) +
                                     Slot::kPayloadOffset);
  }

  /// Tells every peer what this call is. One block of the launch does this, before any wait.
  __device__ void send_header() const {
    // In the same warp, keeping the history would delay the headers.
    const bool records = thread() == (kMaskable ? rank() : blockDim.x * blockDim.y - 1);
    if (thread() >= world_size() && !records) return;
    const Waiter self = waiter(args_);
    if (is_peer_thread()) {
      slot(static_cast<int>(threadIdx.x)).headers[rank()].write(self.operation, self.signature);
    } else if (records) {
      args_.group.gate->history.begin(self.operation, self.signature, args_.input_bytes, now_ns());
      state().sent_header = true;
    }
  }

  /// What check_headers() waits for from every peer.
  [[nodiscard]] __device__ Header own_header() const {
    const Waiter self = waiter(args_);
    return {Tagged::make(self.operation, self.signature.shape),
            Tagged::make(self.operation, self.signature.call)};
  }

  /// Starts to read the peers' greetings. If they are there, check_headers() makes no trip to L2.
  __device__ void prefetch_headers() {
    if (is_peer_thread()) prefetched_ = slot(rank()).headers[threadIdx.x].copy();
    has_prefetched_ = true;
  }

  /// The same with every later poll of wait(), for a kernel that ends when its data has come.
  __device__ void prefetch_headers_while_waiting() { prefetches_ = true; }

  /// Waits for every peer's greeting, and checks that it makes the same call. Every block does this
  /// once, and the next sync() spreads the result; until then a mismatch only spoils outputs that
  /// will be poisoned. A late, lost or mistaken rank is found and named here, so at least one block
  /// must come here before it calls wait().
  __device__ void check_headers() {
    if (!is_peer_thread() || failed_) return;
    const Header& header = slot(rank()).headers[threadIdx.x];
    const Waiter self = waiter(args_);
    Signature other{};
    const bool arrived = (has_prefetched_ && prefetched_.is_of(self.operation, other)) ||
                         spin_until([&] { return header.read(self.operation, other); },
                                    [this](unsigned) { return judge(args_); });
    if (arrived && other == self.signature) return;
    if (arrived) raise_mismatch(args_, other.shape, other.call);
    failed_ = true;
  }

  /// Polls until `ready()`. False if the operation fails first. This is inlined in every hot loop,
  /// so it only notices failure and leaves the explaining to check_headers() and leave().
  template <class Ready>
  __device__ __forceinline__ bool wait(Ready ready, Lanes lanes = Lanes::kAny) {
    const auto keep_waiting = [this, lanes](unsigned polls) {
      if (!kMaskable) return !failed_ && may_wait_on(args_, polls);
      const bool goes_on = may_wait_on_outlined(args_, polls) & !failed_;
      return lanes == Lanes::kAll ? __all_sync(~0U, goes_on) != 0 : goes_on;
    };
    const auto poll = [&] {
      if (prefetches_) prefetch_headers();
      return ready();
    };
    if (spin_until(poll, keep_waiting)) return true;
    failed_ = true;
    return false;
  }

  /// Fails the operation for what this thread has found. The next sync() tells the block.
  __device__ void refuse(FaultKind kind, RankSet culprits, std::int64_t first = 0,
                         std::int64_t second = 0) {
    raise_refusal(args_, kind, culprits, first, second);
    failed_ = true;
  }

  /// For a failure that a rejoin() has found.
  __device__ void give_up() { failed_ = true; }

  /// Like refuse(), for a peer or a handle that has other members. The buffer does not fail.
  __device__ void spoil() {
    mark_spoiled(args_.group, operation());
    failed_ = true;
  }

  /// Takes on the failure of any block of this rank. If there is none, every block that fails later
  /// sees what this block wrote before its last sync().
  __device__ void observe_failure() {
    const Group& group = args_.group;
    if (kMaskable && group.elastic) {
      fence_system();
      const bool spoiled = load_sys(group.gate->spoiled) == operation();
      const bool shut_out = load_sys(group.slot(rank(), 0).shut_out) != 0;
      failed_ = has_failed(*group.gate) || failed_ || spoiled || shut_out;
      return;
    }
    __threadfence();
    failed_ = failed_ || has_failed(*group.gate);
  }

  /// The other side of observe_failure(), for a block that has failed and will poison shared
  /// outputs. True if the operation is only spoiled, and then pass_over() must follow.
  __device__ bool publish_failure() {
    if (thread() == 0) {
      state().spoiled = !state().gate_state.failed() && !has_failed(*args_.group.gate) &&
                        is_spoiled(args_.group, operation(), members());
      if (!state().spoiled) raise_stall(args_);
      __threadfence();
    }
    sync();
    return state().spoiled;
  }

  /// Ends a spoiled operation. It must still hear from those who are left, since the next one
  /// overwrites the slot that they read in the last.
  __device__ void pass_over(Half half) {
    failed_ = false;
    if (thread() == 0) {
      store_sys(*args_.group.spoiled, operation());
      fence_system();  // The host reads it once the operation is complete.
      state().sent_header = false;
    }
    if (half != Half::kSend && is_peer_thread()) {
      failed_ = !outwait(args_);
      fence_release();  // The next operation's stores follow the peers' reads.
    }
    sync();
  }

  /// A block barrier that also shares failure. Warps may come to it from different places.
  /// Use no other after entry: a long wait can leave a warp split through this kind, and on Hopper
  /// such a warp has deadlocked in a later __syncthreads().
  __device__ bool sync() {
    __syncwarp();
    failed_ = barrier_or(failed_);
    return ok();
  }

  /// A barrier of the same kind for only `threads` threads of the block, in whole warps.
  static __device__ void sync_some(int threads) {
    __syncwarp();
    barrier_of(threads);
  }

  /// For when thread 0 has data from the same block of every rank.
  __device__ void release_dependents() const {
    if (thread() == 0 && args_.release == Release::kOncePeersRun) release_later_kernels();
  }

  /// Follows the last sync() and any poisoning.
  __device__ void leave(Half half = Half::kWhole) {
    if (leave_if_plain(half)) return;
    // Thread 0 speaks for the block, so the stores that followed the last sync() must be done.
    sync();
    if (thread() != 0) return;
    const Completion& completion = args_.completion;
    Gate& gate = *args_.group.gate;
    if (failed_) {
      raise_stall(args_);
      gate.history.fail(operation());
    } else if (completion.shares != nullptr) {
      // The worker's kernels are on this GPU, so device scope orders the outputs before this. The
      // fence also makes the exit below a release, for a kernel that lingers.
      fence_release_on_device();
      fetch_add(*completion.shares, share());
    }
    vacate(half, completion.answer == nullptr);
    if (half != Half::kReceive && completion.answer != nullptr) exit_and_wake(gate, completion);
  }

  /// The same, unless the block has failed or must tell a worker. True if it has left.
  __device__ bool leave_if_plain(Half half) const {
    if (failed_ | args_.completion.is_wanted()) return false;
    if (thread() == 0) vacate(half, true);
    return true;
  }

 private:
  struct State {
    GateState gate_state;
    std::uint64_t start_ns;
    bool sent_header;
    bool spoiled;
    RankSet members;
  };

  __device__ BasicCollective(const CollectiveArgs& args, std::nullptr_t) : args_(args) {
    find_slots();
  }

  __device__ void find_slots() {
    slots_ = reinterpret_cast<std::byte*>(&args_.group.slot(0, operation()));
    if (kMaskable) slots_ = pinned(slots_);
  }

  static __device__ State& state() {
    __shared__ State block_state;
    return block_state;
  }

  /// When the block first found a wait long. Threads that race here store much the same time.
  static __device__ std::uint64_t start_ns() {
    if (load_sys(state().start_ns) == 0) store_sys(state().start_ns, now_ns());
    return load_sys(state().start_ns);
  }

  static __device__ std::uint64_t share() {
    return GateState::share(block(), kMaskable ? gridDim.x : gridDim.x * gridDim.y);
  }

  /// Thread p speaks to rank p.
  [[nodiscard]] __device__ bool is_peer_thread() const {
    return thread() < world_size() && thread() != rank() && has(static_cast<int>(thread()));
  }

  /// For a wait that lasts.
  static __device__ bool keeps_members(const CollectiveArgs& args) {
    if (!kMaskable || !args.group.elastic) return true;
    refresh_mask(args);
    return !is_spoiled(args.group, operation(), members());
  }

  static __device__ __forceinline__ bool may_wait_on(const CollectiveArgs& args, unsigned polls) {
    constexpr unsigned kPollsPerLook = 1 << 15;
    const Group& group = args.group;
    if (has_failed(*group.gate) || !keeps_members(args)) return false;
    if (polls % kPollsPerLook != 0) return true;
    const std::uint64_t since_ns = start_ns();
    const auto waited_ns = static_cast<std::int64_t>(now_ns() - since_ns);
    const std::uint64_t wait_limit_ns = kMaskable
                                            ? group.status->wait_limit_ns(group.rank)
                                            : load_sys(group.status->ranks[group.rank].timeout_ns);
    return !group.status->aborted() && waited_ns < static_cast<std::int64_t>(wait_limit_ns);
  }

  static __device__ Waiter waiter(const CollectiveArgs& args) {
    const GateState gate_state = state().gate_state;
    return {args.group.rank, args.group.world_size, gate_state.operation(),
            args.signature.after_rejections(gate_state.rejections())};
  }

  static __device__ void enter(const CollectiveArgs& args, Half half) {
    Gate& gate = *args.group.gate;
    const bool resumes = half == Half::kReceive;
    const GateState gate_state{fetch_add_alone(gate.state, resumes ? 0 : share())};
    const std::uint64_t inside = fetch_add_alone(gate.occupants, args.launch_id);
    state().gate_state = gate_state;
    state().start_ns = 0;
    state().sent_header = false;
    if (kMaskable) state().members = first_ranks(args.group.world_size);
    const bool overlaps = inside != (inside & kBlockCountMask) * args.launch_id;
    const bool has_mask = kMaskable && (args.group.elastic | (args.group.masked_ranks != 0));
    if (overlaps | gate_state.guarded() | resumes | has_mask) admit(args, overlaps, resumes);
  }

  // The rare paths stay out of line, so that they cost the hot loops no registers.

  /// For kernels with so many waits that fetching their instructions would be most of their time.
  static __device__ __noinline__ bool may_wait_on_outlined(const CollectiveArgs& args,
                                                           unsigned polls) {
    return may_wait_on(args, polls);
  }

  static __device__ __noinline__ void admit(const CollectiveArgs& args, bool overlaps,
                                            bool resumes) {
    GateState& gate_state = state().gate_state;
    if (kMaskable && resumes) {
      // It has taken no share, so it shows itself and then reads the gate. Gate::obey() does the
      // reverse.
      Gate& gate = *args.group.gate;
      __threadfence();
      gate_state.bits = load_sys(gate.state) - GateState::kOperation;
      state().sent_header = block() == 0;
      if (block() == 0) gate.history.begin_again(gate_state.operation(), now_ns());
    }
    if (overlaps || gate_state.guarded()) examine(args, overlaps);
    if (!kMaskable) return;
    RankSet members = read_members(args.group);
    if (args.group.elastic && !resumes && !gate_state.failed())
      members = agree_on_members(*args.group.gate, operation(), members);
    state().members = members;
    if (!includes(members, args.group.rank)) gate_state.bits |= GateState::kFailed;
  }

  static __device__ void examine(const CollectiveArgs& args, bool overlaps) {
    const Group& group = args.group;
    if (overlaps) {
      raise_fault(*group.gate, *group.status, group.rank,
                  waiter(args).fault(FaultKind::kConcurrentUse, only(group.rank)));
    } else if (state().gate_state.failed()) {
      return;
    } else if (may_pass_guard(*group.gate, *group.status, waiter(args), args.extent_bytes)) {
      // The memory of a rank that has gone may have been unmapped meanwhile.
      if (kMaskable && group.elastic) follow_mask(group);
      return;
    }
    state().gate_state.bits |= GateState::kFailed;
  }

  static __device__ __noinline__ void refresh_mask(const CollectiveArgs& args) {
    if (takes_look(args.group.gate->followed_ns, start_ns())) follow_mask(args.group);
  }

  /// Waits until this thread's peer has begun the operation, or is no member.
  static __device__ __noinline__ bool outwait(const CollectiveArgs& args) {
    const Group& group = args.group;
    const auto peer = static_cast<int>(thread());
    Signature other{};
    return spin_until(
        [&] {
          return ArrivedHeaders{group, operation()}(peer, other) ||
                 !includes(read_members(group), peer);
        },
        [&](unsigned) {
          if (group.elastic) refresh_mask(args);
          return is_in_time(args);
        });
  }

  static __device__ __noinline__ void raise_mismatch(const CollectiveArgs& args,
                                                     std::uint64_t shape, std::uint64_t call) {
    const Group& group = args.group;
    raise_fault(*group.gate, *group.status, group.rank,
                waiter(args).mismatch(static_cast<int>(threadIdx.x), {shape, call}));
  }

  static __device__ __noinline__ void raise_refusal(const CollectiveArgs& args, FaultKind kind,
                                                    RankSet culprits, std::int64_t first,
                                                    std::int64_t second) {
    const Group& group = args.group;
    raise_fault(*group.gate, *group.status, group.rank,
                waiter(args).fault(kind, culprits, first, second));
  }

  /// Unless the cause has been reported already, a wait() ran into the deadline.
  static __device__ __noinline__ void raise_stall(const CollectiveArgs& args) {
    const Group& group = args.group;
    if (has_failed(*group.gate)) return;
    const Waiter self = waiter(args);
    raise_fault(
        *group.gate, *group.status, group.rank,
        judge_wait(*group.status, self, ~std::uint64_t{0}, ArrivedHeaders{group, self.operation}));
  }

  static __device__ __noinline__ bool judge(const CollectiveArgs& args) {
    return keeps_members(args) && is_in_time(args);
  }

  static __device__ bool is_in_time(const CollectiveArgs& args) {
    const Group& group = args.group;
    const Waiter self = waiter(args);
    return may_keep_waiting(*group.gate, *group.status, self, start_ns(),
                            ArrivedHeaders{group, self.operation});
  }

  __device__ void vacate(Half half, bool exits) const {
    Gate& gate = *args_.group.gate;
    if (state().sent_header && !failed_) gate.history.end(operation(), now_ns());
    fetch_add_alone(gate.occupants, 0 - args_.launch_id);
    if (half != Half::kReceive && exits) fetch_add_alone(gate.exits, share());
  }

  /// The last block out wakes the worker's stream.
  static __device__ void exit_and_wake(Gate& gate, const Completion& completion) {
    __threadfence();
    const std::uint64_t exits = fetch_add(gate.exits, share()) + share();
    if (exits % GateState::kOperation != 0) return;
    fence_system();
    // One store, so that a daemon which is killed cannot complete a stream without waking it.
    const std::uint32_t done = has_failed(gate) ? completion.number - 1 : completion.number;
    store_sys(*completion.answer, std::uint64_t{1} << 32 | done);
  }

  const CollectiveArgs& args_;
  std::byte* slots_;  // Rank 0's slot for this operation.
  bool failed_ = false;
  // These cost nothing in a kernel that never prefetches headers.
  bool prefetches_ = false;
  bool has_prefetched_ = false;
  Header prefetched_{};
};

using Collective = BasicCollective<false>;

}  // namespace commd::gpu
