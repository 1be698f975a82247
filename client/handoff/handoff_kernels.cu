#include <cuda_runtime.h>

#include <algorithm>
#include <array>

#include "client/handoff/handoff_kernels.h"
#include "client/handoff/register_copy.cuh"
#include "kernels/all_reduce/finalize.cuh"
#include "kernels/core/bytes.cuh"
#include "kernels/core/dependent_launch.cuh"
#include "kernels/core/wait.cuh"

namespace commd::gpu {
namespace {

constexpr int kCopyThreads = 256;
constexpr int kPostThreads = 128;

/// For `blocks` blocks together, of which this is number `block`.
template <class Unit>
__device__ void copy_as(const Transfer& transfer, int block, int blocks) {
  const auto* __restrict__ from = reinterpret_cast<const Unit*>(transfer.from);
  auto* __restrict__ to = reinterpret_cast<Unit*>(transfer.to);
  const std::int64_t count = transfer.bytes / sizeof(Unit);
#pragma unroll 4
  for (std::int64_t i = block * kCopyThreads + threadIdx.x; i < count; i += blocks * kCopyThreads)
    to[i] = from[i];
}

/// The grid splits into teams, so that short parts are copied side by side.
__device__ void copy(const Transfers& transfers, const RowsInUse& in_use) {
  const auto grid = static_cast<int>(gridDim.x);
  const auto block = static_cast<int>(blockIdx.x);
  for (const Transfer& transfer : transfers) {
    const int parts = in_use.parts_of(transfer);
    const int teams = min(max(parts, 1), grid);
    const int blocks = grid / teams;
    for (int index = block % teams; index < parts && block / teams < blocks; index += teams) {
      const Transfer part = in_use.part_of(transfer, index);
      const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(part.from) |
                                  reinterpret_cast<std::uintptr_t>(part.to) | part.bytes;
      if (bits % sizeof(uint4) == 0) {
        copy_as<uint4>(part, block / teams, blocks);
      } else if (bits % sizeof(std::uint16_t) == 0) {
        copy_as<std::uint16_t>(part, block / teams, blocks);
      } else {
        copy_as<std::uint8_t>(part, block / teams, blocks);
      }
    }
  }
}

/// For `blocks` blocks together, of which this is number `block`.
__device__ void poison_outputs(const Handoff& handoff, unsigned block, unsigned blocks) {
  for (const Transfer& output : handoff.outputs)
    fill_bytes(output.to, output.bytes, output.poison, block * blockDim.x + threadIdx.x,
               blocks * blockDim.x);
}

__device__ std::uint64_t own_share() { return GateState::share(blockIdx.x, gridDim.x); }

__device__ Waiter waiter(const HandoffArgs& args, GateState gate_state) {
  return {args.group.rank, args.group.world_size, gate_state.operation(),
          args.handoff.post.signature.after_rejections(gate_state.rejections())};
}

/// The staging area and the mailbox belong to one handoff from its first kernel to its last.
/// False if another holds them.
__device__ bool claim(const HandoffArgs& args) {
  const std::uint64_t holder = atomicCAS(
      reinterpret_cast<unsigned long long*>(&args.group.gate->occupants), 0, args.launch_id);
  return holder == 0 || holder == args.launch_id;
}

/// Returns `gate state`, marked failed unless the handoff may touch the buffer's memory.
__device__ GateState admit(const HandoffArgs& args, GateState gate_state, bool claimed) {
  const Group& group = args.group;
  const Waiter self = waiter(args, gate_state);
  if (!claimed) {
    raise_fault(*group.gate, *group.status, group.rank,
                self.fault(FaultKind::kConcurrentUse, only(group.rank)));
  } else if (gate_state.failed() || !gate_state.guarded() ||
             may_pass_guard(*group.gate, *group.status, self, args.handoff.extent_bytes)) {
    return gate_state;
  }
  return {gate_state.bits | GateState::kFailed};
}

/// Thread 0's answer, for the whole block.
template <class Question>
__device__ bool ask_once(Question question) {
  return __syncthreads_or(threadIdx.x == 0 && question()) != 0;
}

/// This takes no gate state, so it shows itself and then reads the gate. Gate::obey() does the
/// reverse.
__device__ bool may_stage(const HandoffArgs& args) {
  return ask_once([&] {
    const bool claimed = claim(args);
    __threadfence();
    return !admit(args, {load_sys(args.group.gate->state)}, claimed).failed();
  });
}

__global__ void stage_in(const __grid_constant__ HandoffArgs args) {
  if (may_stage(args)) copy(args.handoff.inputs, args.handoff.in_use);
}

constexpr int kWarpBytes = kWarpSize * kPacketBytes;

/// A warp takes kWarpBytes of a token at a time.
template <class Format>
__global__ void finalize_in(const __grid_constant__ HandoffArgs args) {
  constexpr int kBatch = 8;
  if (!may_stage(args)) return;
  copy(args.handoff.inputs, args.handoff.in_use);
  const Finalizing& work = args.handoff.finalizing;
  const Experts& experts = work.experts;
  const int row_bytes = work.hidden * int{sizeof(typename Format::Bits)};
  const int pieces = ceil_div(row_bytes, int{kWarpBytes});
  for (std::int64_t piece = (blockIdx.x * kCopyThreads + threadIdx.x) / kWarpSize;
       piece < std::int64_t{work.tokens} * pieces; piece += gridDim.x * kCopyThreads / kWarpSize) {
    const auto token = static_cast<int>(piece / pieces);
    const auto at =
        static_cast<int>(piece % pieces * kWarpBytes + threadIdx.x % kWarpSize * kPacketBytes);
    const auto offset = [&](int row) { return std::int64_t{row} * row_bytes + at; };
    int bad_row = -1;
    Packet input = sum_expert_rows<Format, kBatch>(
        experts, token, read_choice<Format>(experts, token, 0), bad_row, [&](int row) {
          return row < 0 ? Packet{} : load_bytes(experts.data + offset(row), row_bytes - at);
        });
    if (bad_row != -1) {
      const Group& group = args.group;
      const Waiter self = waiter(args, {load_sys(group.gate->state)});
      raise_fault(
          *group.gate, *group.status, group.rank,
          self.fault(FaultKind::kBadRow, only(group.rank), experts.first_token + token, bad_row));
    }
    if (experts.shared != nullptr)
      input = added<Format>(input, load_bytes(experts.shared + offset(token), row_bytes - at));
    store_bytes(work.to + offset(token), row_bytes - at, input);
  }
}

/// Indexed by DType.
constexpr std::array kFinalizeIn{finalize_in<BFloat16>, finalize_in<Float16>, finalize_in<Float32>};

__device__ bool await_daemon(const HandoffArgs& args, const Waiter& self) {
  Gate& gate = *args.group.gate;
  const auto number = static_cast<std::uint32_t>(self.operation);
  // The results are read after a fence, or by later kernels.
  const auto completed = [&] {
    return load_sys(gate.completed) == self.operation * GateState::kOperation;
  };
  const auto arrived = [&](int peer, Signature& other) {
    return args.page->mailboxes[peer].has_reached(self.operation, other);
  };
  const std::uint64_t start_ns = now_ns();
  if (spin_until(completed, [&](unsigned) {
        return may_keep_waiting(gate, *args.group.status, self, start_ns, arrived);
      })) {
    return true;
  }
  const std::uint64_t failed_ns = now_ns();
  const auto may_complete = [&](unsigned) {
    return args.page->is_running(number) && now_ns() - failed_ns < SharedPage::kGraceNs;
  };
  return may_complete(0) && spin_until(completed, may_complete);
}

/// A send leaves the gate, and its receive comes back in without a gate state of its own. That
/// waits for the post even if the gate has failed since, as the daemon may be writing the outputs.
__device__ GateState enter_gate(const HandoffArgs& args) {
  Gate& gate = *args.group.gate;
  GateState gate_state{};
  if (args.half == Half::kReceive) {
    const bool claimed = claim(args);
    fetch_add(gate.exits, 0 - GateState::kOperation);
    __threadfence();
    gate_state = admit(args,
                       {(load_sys(gate.state) - GateState::kOperation) &
                        ~(GateState::kFailed | GateState::kGuarded)},
                       claimed);
  } else {
    const GateState taken{fetch_add(gate.state, own_share())};
    gate_state = admit(args, taken, claim(args));
  }
  if (!args.may_split || alternate_halves(gate, args.half)) return gate_state;
  raise_fault(gate, *args.group.status, args.group.rank,
              waiter(args, gate_state).fault(FaultKind::kUnpairedHook, only(args.group.rank)));
  return {gate_state.bits | GateState::kFailed};
}

/// For thread 0. True in the last block to leave.
__device__ bool count_exit(Gate& gate) {
  const std::uint64_t before = fetch_add(gate.exits, own_share());
  return gridDim.x == 1 || (before + own_share()) % GateState::kOperation == 0;
}

__device__ void vacate(Gate& gate) { store_sys(gate.occupants, std::uint64_t{0}); }

/// For the first warp, once the block has staged its part or has failed. True in the last block to
/// come here, unless one has failed.
__device__ bool is_last_to_stage(Gate& gate) {
  bool is_last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(&gate.tickets, gridDim.x - 1) == gridDim.x - 1;
    if (is_last) __threadfence();
    is_last = is_last && !has_failed(gate);
  }
  __syncwarp();
  return __shfl_sync(~0U, static_cast<int>(is_last), 0) != 0;
}

/// Thread 0 takes the gate state, while the block's loads fly.
__device__ GateState enter_gate_and_stage(const HandoffArgs& args) {
  RegisterCopy registers;
  registers.load(args.handoff.inputs, RegisterCopy::first_pass());
  GateState gate_state{GateState::kFailed};
  if (threadIdx.x == 0) gate_state = enter_gate(args);
  if (ask_once([&] { return !gate_state.failed(); }))
    registers.deliver(args.handoff.inputs, args.small.passes_in);
  __syncthreads();
  return gate_state;
}

/// For the first warp. `staged` says that the block has written operands, which the post releases:
/// to a kernel that lingers, and to the daemon's CPU and so to what that launches.
__device__ __forceinline__ void write_post(const HandoffArgs& args, const Waiter& self,
                                           bool staged) {
  constexpr unsigned kHeaderWords = Mailbox::kHeaderWords;
  static_assert(kHeaderWords + Post::kWords <= kWarpSize);
  static_assert(offsetof(Mailbox, words) == kHeaderWords * sizeof(std::uint64_t));
  // Words that short posts leave alone must never grow so old that their tag comes round again.
  constexpr std::uint64_t kRefreshOperations = 1 << 14;
  const int words = self.operation % kRefreshOperations == 0 ? Post::kWords : args.post_words;
  if (threadIdx.x >= kHeaderWords + words) return;
  const std::uint64_t payload = threadIdx.x >= kHeaderWords
                                    ? args.handoff.post.words[threadIdx.x - kHeaderWords]
                                : threadIdx.x == 0 ? self.signature.shape
                                                   : self.signature.call;
  const std::uint64_t word = Tagged::make(self.operation, payload);
  if (staged) fence_release_on_device();
  if (threadIdx.x < Gate::kPostedWords) store_sys(args.group.gate->posted[threadIdx.x], word);
  if (staged) fence_release();
  // One store for the whole warp, so that the post crosses PCIe in as few writes as possible.
  Mailbox& mailbox = args.page->mailboxes[args.group.rank];
  store_sys(reinterpret_cast<std::uint64_t*>(&mailbox)[threadIdx.x], word);
}

/// The block has finished with staging when this returns.
__device__ void fetch_small_outputs(const HandoffArgs& args) {
  RegisterCopy registers;
  registers.load(args.handoff.outputs, RegisterCopy::first_pass());
  registers.deliver(args.handoff.outputs, args.small.passes_out);
  __syncthreads();
}

/// It never releases a programmatic dependent early, which could take the SMs that the daemon
/// needs.
template <bool kCopies>
__global__ void __launch_bounds__(kCopies ? SmallCopy::kThreads : kPostThreads)
    post(const __grid_constant__ HandoffArgs args) {
  wait_for_earlier_kernels();
  Gate& gate = *args.group.gate;
  Mailbox& mailbox = args.page->mailboxes[args.group.rank];
  GateState gate_state{GateState::kFailed};
  const bool stages = kCopies && args.small.passes_in > 0;
  if (stages) {
    gate_state = enter_gate_and_stage(args);
  } else if (threadIdx.x == 0) {
    gate_state = enter_gate(args);
  }
  gate_state.bits = __shfl_sync(~0U, gate_state.bits, 0);
  const Waiter self = waiter(args, gate_state);

  const bool speaks = !kCopies || gridDim.x == 1 || is_last_to_stage(gate);
  const bool posts = speaks && !gate_state.failed() && args.half != Half::kReceive;
  if (posts) write_post(args, self, stages);
  __syncwarp();
  if (threadIdx.x == 0 && posts) {
    gate.history.begin(self.operation, self.signature, args.handoff.input_bytes, now_ns());
  } else if (threadIdx.x == 0 && speaks && !gate_state.failed()) {
    gate.history.begin_again(self.operation, now_ns());
  }

  if (threadIdx.x == 0 && args.half == Half::kSend) {
    __threadfence();
    count_exit(gate);
    vacate(gate);
  }
  if (!args.spin) {
    if (threadIdx.x == 0 && gate_state.failed()) store_sys(mailbox.wake, 1U);
    return;
  }
  if (args.half == Half::kSend) return;
  const bool fetches = kCopies && args.small.passes_out > 0;
  const bool completed = ask_once([&] {
    const bool done = !gate_state.failed() && await_daemon(args, self);
    if (fetches) __threadfence();  // Pairs with the release of Completion::shares.
    return done;
  });
  if (!args.post_finishes) return;
  if (completed && fetches) fetch_small_outputs(args);
  if (!completed) poison_outputs(args.handoff, 0, 1);  // Another block may not have failed.
  if (threadIdx.x != 0) return;
  if (completed && blockIdx.x == 0) gate.history.end(self.operation, now_ns());
  if (!completed && gridDim.x > 1) gate.history.fail(self.operation);
  if (count_exit(gate)) vacate(gate);
}

/// Being woken proves nothing, since the client's watchdog also wakes a stream that is stuck.
__global__ void finish(const __grid_constant__ HandoffArgs args) {
  Gate& gate = *args.group.gate;
  Mailbox& mailbox = args.page->mailboxes[args.group.rank];
  const bool completed = ask_once([&] {
    const GateState next{load_sys(gate.state)};
    if (next.failed()) return false;
    return args.spin ? load_sys(gate.completed) == next.entries()
                     : load_sys(mailbox.completed) == static_cast<std::uint32_t>(next.begun());
  });
  if (completed) {
    copy(args.handoff.outputs, args.handoff.in_use);
    args.handoff.scales.run(static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x),
                            static_cast<int>(gridDim.x * blockDim.x));
  } else {
    poison_outputs(args.handoff, blockIdx.x, gridDim.x);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (!completed && blockIdx.x == 0) {
    // If the daemon's kernel failed, the daemon is about to pass on why.
    const std::uint64_t start_ns = now_ns();
    while (!has_failed(gate) && !args.group.status->stops(args.group.rank) &&
           now_ns() - start_ns < SharedPage::kGraceNs)
      __nanosleep(50'000);
    raise_fault(gate, *args.group.status, args.group.rank, {FaultKind::kLaunchFailed});
  }
  if (!count_exit(gate)) return;
  if (completed) gate.history.end(GateState{load_sys(gate.state)}.begun(), now_ns());
  vacate(gate);
  if (!args.spin) store_sys(mailbox.wake, 0U);
}

unsigned copy_blocks(std::int64_t bytes) {
  constexpr std::int64_t kBlockBytes = 2 * kCopyThreads * sizeof(uint4);
  return std::clamp<std::int64_t>(ceil_div(bytes, kBlockBytes), 1, kMaxBlocks);
}

}  // namespace

bool load_handoff_kernels() {
  load_kernels(kFinalizeIn);
  return load_kernels(std::array{stage_in, post<false>, post<true>, finish});
}

void launch_stage_in(const HandoffArgs& args, std::int64_t bytes, Stream stream) {
  stage_in<<<copy_blocks(bytes), kCopyThreads, 0, stream>>>(args);
  check_runtime(cudaGetLastError(), "stage the inputs");
}

void launch_finalize_in(const HandoffArgs& args, Stream stream) {
  const Finalizing& work = args.handoff.finalizing;
  const std::int64_t bytes = element_bytes(work.dtype) * work.tokens * work.hidden;
  // A packet for each thread, where copy_blocks() gives two.
  const auto kernel = kFinalizeIn.at(static_cast<std::size_t>(work.dtype));
  kernel<<<copy_blocks(2 * bytes), kCopyThreads, 0, stream>>>(args);
  check_runtime(cudaGetLastError(), "finalize the expert rows");
}

void launch_post(const HandoffArgs& args, Stream stream) {
  const bool copies = args.small.passes_in + args.small.passes_out > 0;
  check_runtime(launch(copies ? post<true> : post<false>, args.small.blocks,
                       copies ? SmallCopy::kThreads : kPostThreads, stream,
                       args.handoff.programmatic_launch, args),
                "post to the daemon");
}

void launch_finish(const HandoffArgs& args, std::int64_t bytes, Stream stream) {
  finish<<<copy_blocks(bytes), kCopyThreads, 0, stream>>>(args);
  check_runtime(cudaGetLastError(), "fetch the outputs");
}

}  // namespace commd::gpu
