#include <cuda_runtime.h>

#include <atomic>
#include <string>

#include "commd/error.h"
#include "kernels/core/collective.cuh"
#include "kernels/core/cuda_launch.h"

namespace commd::gpu {
namespace {

__global__ void count_rejection(const __grid_constant__ Group group) {
  const Fault fault =
      count_refusal(*group.gate, *group.status, group.rank, group.world_size, Pause());
  if (fault.kind != FaultKind::kNone) raise_fault(*group.gate, *group.status, group.rank, fault);
}

__global__ void order_gate(const __grid_constant__ Group group, GateOrder order,
                           std::uint32_t* to_clear) {
  if (to_clear != nullptr) store_before_loads(*to_clear, 0U);
  if (group.elastic) follow_mask(group);
  if (order.action == GateOrder::kFollowMask) return;
  const std::uint64_t answer = group.gate->obey(order);
  if (group.elastic && order.action == GateOrder::kRestart && answer != GateOrder::kBusy)
    fetch_and(group.gate->masked_ranks, group.status->rank_mask().masked_ranks());
  store_sys(group.status->ranks[group.rank].gate_answer, answer);
}

__global__ void show_mask(const StatusPage* status, std::int32_t* masked) {
  masked[threadIdx.x] = status->has_masked(static_cast<int>(threadIdx.x)) ? 1 : 0;
}

__global__ void probe_multicast(const Group group, int parity) {
  constexpr int kPackets = kProbeBytes / kPacketBytes;
  const auto index = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  Packet packet;
  // The high halves cover every sign and exponent, NaNs and subnormals among them.
  for (unsigned word = 0; word < 4; ++word)
    packet.words[word] = (4 * index + word) << 18 | (index * 0x9E3779B9U + group.rank) >> 14;
  const int at = 2 * group.rank * kPackets + index;
  std::byte* all = group.multicast + Group::slot_offset(0, parity) + Slot::kPayloadOffset;
  send_to_all(reinterpret_cast<Packet*>(all) + at, packet);
  for (int peer = 0; peer < group.world_size; ++peer)
    send(reinterpret_cast<Packet*>(group.slot(peer, parity).payload()) + at + kPackets, packet);
}

__global__ void probe_peer(Packet* to, const Packet* from) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  send(to + index, peek(from + index));
}

constexpr int kProbeThreads = 256;
constexpr int kProbeBlocks = kProbeBytes / kPacketBytes / kProbeThreads;

/// Empty unless the error says that this build has no code that the GPU can run.
std::string explain_missing_code(cudaError_t error) {
  switch (error) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return "this build of commd is for other GPUs";
    case cudaErrorUnsupportedPtxVersion:
      return "this build of commd has no machine code for the GPU, and the driver is too old for "
             "its PTX; "
             "upgrade the driver to one for CUDA " +
             std::to_string(CUDART_VERSION / 1000) + "." +
             std::to_string(CUDART_VERSION % 1000 / 10);
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return "this build of commd has no machine code for the GPU, and the driver's compiler is "
             "missing or turned off";
    default:
      return "";
  }
}

}  // namespace

void check_runtime(int result, const char* action) {
  const auto error = static_cast<cudaError_t>(result);
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  throw Error(error == cudaErrorMemoryAllocation ? ErrorCode::kOutOfMemory : ErrorCode::kInternal,
              std::string("CUDA could not ") + action + ": " + cudaGetErrorString(error));
}

std::uint64_t new_launch_id() {
  static std::atomic<std::uint32_t> launches{0};
  return (std::uint64_t{++launches} * (Collective::kBlockCountMask + 1)) + 1;
}

bool load_kernel(const void* kernel) {
  cudaFuncAttributes attributes{};
  const cudaError_t result = cudaFuncGetAttributes(&attributes, kernel);
  if (const std::string cause = explain_missing_code(result); !cause.empty()) {
    cudaGetLastError();
    throw Error(ErrorCode::kUnavailable, cause + "; a build on this machine has code for its GPUs");
  }
  check_runtime(result, "load a kernel");
  return attributes.ptxVersion >= 90;
}

void load_gate_kernels() {
  load_kernel(reinterpret_cast<const void*>(count_rejection));
  load_kernel(reinterpret_cast<const void*>(order_gate));
  load_kernel(reinterpret_cast<const void*>(show_mask));
}

void load_probe_kernels() {
  load_kernel(reinterpret_cast<const void*>(probe_multicast));
  load_kernel(reinterpret_cast<const void*>(probe_peer));
}

void launch_rejection(const Group& group, Stream stream) {
  count_rejection<<<1, 1, 0, stream>>>(group);
  check_runtime(cudaGetLastError(), "record a refused call");
}

void launch_gate_order(const Group& group, GateOrder order, Stream stream,
                       std::uint32_t* to_clear) {
  order_gate<<<1, 1, 0, stream>>>(group, order, to_clear);
  check_runtime(cudaGetLastError(), "guard the gate");
}

void launch_multicast_probe(const Group& group, int parity, Stream stream) {
  probe_multicast<<<kProbeBlocks, kProbeThreads, 0, stream>>>(group, parity);
  check_runtime(cudaGetLastError(), "try multicast");
}

void launch_peer_probe(std::byte* to, const std::byte* from, Stream stream) {
  probe_peer<<<kProbeBlocks, kProbeThreads, 0, stream>>>(reinterpret_cast<Packet*>(to),
                                                         reinterpret_cast<const Packet*>(from));
  check_runtime(cudaGetLastError(), "try peer access");
}

void launch_mask_query(const Group& group, std::int32_t* masked, Stream stream) {
  show_mask<<<1, group.world_size, 0, stream>>>(group.status, masked);
  check_runtime(cudaGetLastError(), "read the mask");
}

}  // namespace commd::gpu
