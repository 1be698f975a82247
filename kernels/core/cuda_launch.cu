#include <cuda_runtime.h>

#include <atomic>
#include <string>

#include "commd/error.h"
#include "kernels/core/cuda_launch.h"
#include "kernels/core/round.cuh"

namespace commd::gpu {
namespace {

__global__ void count_rejection(Gate* gate, RankStatus* status) {
  const Ticket ticket{load_shared(gate->ticket)};
  atomicXor(as_atomic(gate->ticket), ticket.next_rejection());
  store_shared(status->rejections, ticket.rejections() + 1U);
}

__global__ void close_gate(Gate* gate, std::uint32_t* drained) {
  constexpr std::uint64_t kPatienceNs = 5'000'000'000;
  const std::uint64_t start_ns = now_ns();
  atomicOr(as_atomic(gate->ticket), Ticket::kClosed);
  const auto empty = [&] {
    // Exits are read first, so equality means that there was a moment with nobody inside.
    __threadfence();
    const std::uint64_t exits = load_shared(gate->exits);
    __threadfence();
    return exits == Ticket{load_shared(gate->ticket)}.entries();
  };
  if (spin_until(empty, [&](unsigned) { return now_ns() - start_ns < kPatienceNs; })) *drained = 1;
}

}  // namespace

void check_runtime(int result, const char* action) {
  const auto error = static_cast<cudaError_t>(result);
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  throw Error(error == cudaErrorMemoryAllocation ? ErrorCode::kOutOfMemory : ErrorCode::kInternal,
              std::string("CUDA could not ") + action + ": " + cudaGetErrorString(error));
}

std::uint64_t new_badge() {
  static std::atomic<std::uint32_t> launches{0};
  return (std::uint64_t{++launches} * (Round::kBadgeCountMask + 1)) + 1;
}

int load_kernel(const void* kernel) {
  cudaFuncAttributes attributes{};
  check_runtime(cudaFuncGetAttributes(&attributes, kernel),
                "load a kernel (was commd built for this GPU's architecture?)");
  return attributes.ptxVersion;
}

void load_gate_kernels() {
  load_kernel(reinterpret_cast<const void*>(count_rejection));
  load_kernel(reinterpret_cast<const void*>(close_gate));
}

void launch_rejection(const Group& group, Stream stream) {
  count_rejection<<<1, 1, 0, stream>>>(group.gate, &group.status->ranks[group.rank]);
  check_runtime(cudaGetLastError(), "record a refused call");
}

void launch_gate_closer(Gate* gate, std::uint32_t* drained, Stream stream) {
  close_gate<<<1, 1, 0, stream>>>(gate, drained);
  check_runtime(cudaGetLastError(), "close the gate");
}

}  // namespace commd::gpu
