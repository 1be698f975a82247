// Times one rank's all-reduce with the whole GPU, as a node with a GPU for each rank plans it.
//
// Before each call, a kernel puts in the rank's slot all that its peers would send. So this shows
// the rank's own chain and its need for SMs, and nothing of the links. A call that goes round the
// ring needs live peers, and is left out.
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <iostream>
#include <utility>

#include "kernels/all_reduce/cuda.h"
#include "kernels/all_reduce/launch.cuh"
#include "kernels/core/fault_report.h"

namespace commd::gpu {
namespace {

constexpr std::uint32_t kOnes = 0x3F803F80;
constexpr int kHidden = 7168;
constexpr int kMostRanks = 8;
constexpr std::int64_t kTensorBytes = std::int64_t{2048} * kHidden * 2;

enum class Pattern : std::uint8_t { kSum, kNorm, kFp8, kSandwich };

void check(cudaError_t result) { check_runtime(result, "run the benchmark"); }

std::byte* allocate(std::int64_t bytes, int fill) {
  std::byte* data = nullptr;
  check(cudaMalloc(&data, bytes));
  check(cudaMemset(data, fill, bytes));
  return data;
}

__global__ void act_for_peers(Group group, Signature signature, int packets) {
  const std::uint64_t operation = GateState{group.gate->state}.operation();
  Slot& slot = group.slot(0, operation);
  const auto thread = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  for (int at = thread; at < packets; at += static_cast<int>(gridDim.x * blockDim.x))
    reinterpret_cast<Packet*>(slot.payload())[at] = Packet::filled(kOnes);
  const int peer = thread % kMaxRanks;
  if (thread < kMaxBlocks * kMaxRanks)
    slot.steps[thread / kMaxRanks][peer] = peer == 0 ? 0 : 1 << 20;
  if (thread >= kMaxRanks) return;
  slot.headers[peer].write(operation, signature);
  slot.input_offers[peer] = operation << 32 | 1;
}

class Bench {
 public:
  Bench() {
    check(cudaDeviceGetAttribute(&share_.sm_count, cudaDevAttrMultiProcessorCount, 0));
    is_sm_90_ = load_all_reduce_kernels();
    check(cudaStreamCreate(&stream_));
    for (cudaEvent_t& event : events_) check(cudaEventCreate(&event));
    check(cudaMallocHost(&group_.status, sizeof(StatusPage)));
    *group_.status = {};
    group_.status->ranks[0].timeout_ns = 2'000'000'000;
    for (int rank = 0; rank < kMostRanks; ++rank)
      arenas_.bases[rank] = allocate(kTensorBytes, 0x3C);
    arenas_.bytes = kTensorBytes;
  }

  /// Prints microseconds, and blocks.
  void time(int ranks, int tokens, Pattern pattern, bool in_arena) {
    group_.world_size = ranks;
    AllReduceOp op{.programmatic_launch = is_sm_90_,
                   .earliest_release = Release::kOncePeersRun,
                   .may_cluster = is_sm_90_,
                   .tokens = tokens,
                   .hidden = kHidden,
                   .input = arenas_.bases[0],
                   .output = tensors_};
    if (pattern != Pattern::kSum) {
      op.kind = OpKind::kAllReduceRmsNorm;
      op.residual = tensors_ + kTensorBytes;
      op.residual_out = tensors_ + 2 * kTensorBytes;
      op.norm = {true, op.dtype, 1e-6F, tensors_ + 3 * kTensorBytes};
    }
    if (pattern == Pattern::kFp8) {
      op.quantiser = {.format = NormQuantisation::kFp8Static,
                      .all_rows = tokens,
                      .factor = op.norm.weight,
                      .codes = std::exchange(op.output, nullptr)};
    } else if (pattern == Pattern::kSandwich) {
      op.kind = OpKind::kAllReduceSandwich;
      op.post_norm = op.norm;
    }
    const AllReduceArgs args = make_args(op, group_, share_, {});
    const Plan& plan = args.plan;
    if (in_arena ? !plan_in_place(op, plan, ranks) : plan.rows > plan.slot_rows) return;
    const auto prepare = [&] {
      act_for_peers<<<share_.sm_count, kMaxBlockThreads, 0, stream_>>>(
          group_, args.collective.signature, in_arena ? 0 : plan.slot_rows * plan.slot_row_packets);
    };
    const float both = time_steps([&] {
      prepare();
      launch_all_reduce(op, group_, share_, stream_, {}, in_arena ? arenas_ : PeerArenas{});
    });
    if (const auto fault = read_fault(*group_.status, "bench")) throw Error(*fault);
    std::cout << both - time_steps(prepare) << " (" << plan.block_rows * plan.parts << ")";
  }

 private:
  template <class Step>
  float time_steps(Step step) {
    constexpr int kSteps = 50;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t instance = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < kSteps; ++i) step();
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&instance, graph));
    for (cudaEvent_t event : events_) {
      check(cudaGraphLaunch(instance, stream_));
      check(cudaEventRecord(event, stream_));
    }
    check(cudaStreamSynchronize(stream_));
    std::array<float, kReplays> milliseconds{};
    for (int i = 0; i < kReplays; ++i)
      check(cudaEventElapsedTime(&milliseconds.at(i), events_.at(i), events_.at(i + 1)));
    check(cudaGraphExecDestroy(instance));
    check(cudaGraphDestroy(graph));
    std::ranges::sort(milliseconds);
    return milliseconds[kReplays / 2] * 1000 / kSteps;
  }

  static constexpr int kReplays = 11;

  Group group_{allocate(Group::slot_offset(kMostRanks, 0), Slot::kFillByte),
               reinterpret_cast<Gate*>(allocate(sizeof(Gate), 0)), nullptr, Slot::kMaxBytes};
  std::byte* tensors_ = allocate(4 * kTensorBytes, 0x3C);
  PeerArenas arenas_;
  GpuShare share_;
  bool is_sm_90_ = false;
  cudaStream_t stream_ = nullptr;
  std::array<cudaEvent_t, kReplays + 1> events_{};
};

}  // namespace
}  // namespace commd::gpu

int main() try {
  using enum commd::gpu::Pattern;
  commd::gpu::Bench bench;
  std::cout << std::fixed << std::setprecision(1)
            << "| ranks | tokens | input | sum | norm | fp8_static | sandwich |\n"
            << "| ---: | ---: | :--- | ---: | ---: | ---: | ---: |\n";
  for (const int ranks : {2, 8}) {
    for (const int tokens : {1, 16, 64, 128, 512, 2048}) {
      const bool in_arena = tokens >= 512;
      std::cout << "| " << ranks << " | " << tokens << (in_arena ? " | arena" : " | ordinary");
      for (const auto pattern : {kSum, kNorm, kFp8, kSandwich}) {
        std::cout << " | ";
        bench.time(ranks, tokens, pattern, in_arena);
      }
      std::cout << " |\n";
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
