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
  fetch_xor(gate->ticket, ticket.next_rejection());
  store_shared(status->rejections, ticket.rejections() + 1U);
}

__global__ void order_gate(Gate* gate, GateOrder order, RankStatus* status,
                           std::uint32_t* to_clear) {
  if (to_clear != nullptr) store_before_loads(*to_clear, 0U);
  store_shared(status->gate_answer, gate->obey(order));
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

bool load_kernel(const void* kernel) {
  cudaFuncAttributes attributes{};
  check_runtime(cudaFuncGetAttributes(&attributes, kernel),
                "load a kernel (was commd built for this GPU's architecture?)");
  return attributes.ptxVersion >= 90;
}

void load_gate_kernels() {
  load_kernel(reinterpret_cast<const void*>(count_rejection));
  load_kernel(reinterpret_cast<const void*>(order_gate));
}

void launch_rejection(const Group& group, Stream stream) {
  count_rejection<<<1, 1, 0, stream>>>(group.gate, &group.status->ranks[group.rank]);
  check_runtime(cudaGetLastError(), "record a refused call");
}

void launch_gate_order(const Group& group, GateOrder order, Stream stream,
                       std::uint32_t* to_clear) {
  order_gate<<<1, 1, 0, stream>>>(group.gate, order, &group.status->ranks[group.rank], to_clear);
  check_runtime(cudaGetLastError(), "guard the gate");
}

}  // namespace commd::gpu
