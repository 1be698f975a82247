// What the benchmark needs beside the contenders: the floor, and a guard against deadlock.

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <string_view>
#include <vector>

namespace {

constexpr unsigned kFloorThreads = 256;

int flashinfer_sms = 0;

__global__ void read_two_write_two(const uint4* input, const uint4* residual, uint4* out,
                                   uint4* residual_out, unsigned packets) {
  const unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= packets) return;
  const uint4 first = input[at];
  const uint4 second = residual[at];
  out[at] = first;
  residual_out[at] = second;
}

/// How an algorithm uses its slots, as a fraction of a tensor's packets.
struct Staging {
  uint4* ring;
  unsigned ring_packets;  // A power of two.
  unsigned numerator;
  unsigned denominator;
};

/// Marked for early eviction, as commd's outputs are.
__device__ void store_streamed(uint4* to, uint4 value) {
  asm("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x), "r"(value.y),
      "r"(value.z), "r"(value.w)
      : "memory");
}

/// Like read_two_write_two(), and each staged packet is written, read and erased. Nothing waits for
/// anything.
__global__ void with_staging(const uint4* input, const uint4* residual, uint4* out,
                             uint4* residual_out, unsigned packets, Staging staging) {
  const unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= packets) return;
  uint4 first = __ldcs(input + at);
  const uint4 second = __ldcs(residual + at);
  const auto turns_before = [&](unsigned block) {
    return block * staging.numerator / staging.denominator;
  };
  for (unsigned turn = turns_before(blockIdx.x); turn < turns_before(blockIdx.x + 1); ++turn) {
    const unsigned sent = (turn * blockDim.x + threadIdx.x) & (staging.ring_packets - 1);
    uint4* received = staging.ring + (sent ^ staging.ring_packets / 2);
    const uint4 got = __ldcg(received);
    staging.ring[sent] = first;
    *received = {~0U, ~0U, ~0U, ~0U};
    first = {first.x ^ got.x, first.y ^ got.y, first.z ^ got.z, first.w ^ got.w};
  }
  store_streamed(out + at, first);
  store_streamed(residual_out + at, second);
}

/// How many blocks of this kernel node the GPU holds at once, in whole clusters; 0 on failure.
unsigned resident_blocks(const CUDA_KERNEL_NODE_PARAMS& node, CUfunction function,
                         unsigned cluster) {
  int count = 0;
  if (cluster == 1) {
    int sms = 0;
    cuDeviceGetAttribute(&sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(&count, function, static_cast<int>(node.blockDimX),
                                                node.sharedMemBytes);
    return count * sms;
  }
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attribute.value.clusterDim = {cluster, 1, 1};
  const CUlaunchConfig config{
      node.gridDimX, 1, 1, node.blockDimX, 1, 1, node.sharedMemBytes, nullptr, &attribute, 1};
  cuOccupancyMaxActiveClusters(&count, function, &config);
  // Clusters placed by several launches need not pack as tightly as those of one.
  return count * 3 / 4 * cluster;
}

}  // namespace

namespace flashinfer::trtllm_allreduce_fusion {
int get_sm_count() { return flashinfer_sms; }
}  // namespace flashinfer::trtllm_allreduce_fusion

namespace flashinfer::trtllm_moe_allreduce_fusion {
int get_sm_count() { return flashinfer_sms; }
}  // namespace flashinfer::trtllm_moe_allreduce_fusion

extern "C" void flashinfer_set_sms(int sms) { flashinfer_sms = sms; }

extern "C" int launch_floor(const uint4* input, const uint4* residual, uint4* out,
                            uint4* residual_out, unsigned packets, cudaStream_t stream) {
  read_two_write_two<<<(packets + kFloorThreads - 1) / kFloorThreads, kFloorThreads, 0, stream>>>(
      input, residual, out, residual_out, packets);
  return cudaGetLastError();
}

extern "C" int launch_staging_floor(const uint4* input, const uint4* residual, uint4* out,
                                    uint4* residual_out, uint4* ring, unsigned packets,
                                    unsigned ring_packets, unsigned numerator, unsigned denominator,
                                    cudaStream_t stream) {
  with_staging<<<(packets + kFloorThreads - 1) / kFloorThreads, kFloorThreads, 0, stream>>>(
      input, residual, out, residual_out, packets, {ring, ring_packets, numerator, denominator});
  return cudaGetLastError();
}

/// The peers' kernels wait for each other with no deadline, so `grids` of them must fit on the
/// GPU together. This trims each kernel whose name contains `name` to the most that do; all of them
/// stride by their grid. Returns the blocks that such a kernel is left with, or 0 on failure.
extern "C" unsigned fit_graph(CUgraph graph, const char* name, unsigned grids) {
  std::size_t count = 0;
  cuGraphGetNodes(graph, nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  cuGraphGetNodes(graph, nodes.data(), &count);
  unsigned blocks = 0;
  for (CUgraphNode node : nodes) {
    CUDA_KERNEL_NODE_PARAMS params{};
    if (cuGraphKernelNodeGetParams(node, &params) != CUDA_SUCCESS) continue;
    CUfunction function = params.func;
    if (function == nullptr) cuKernelGetFunction(&function, params.kern);
    const char* found = "";
    cuFuncGetName(&found, function);
    if (std::string_view(found).find(name) == std::string_view::npos) continue;

    CUkernelNodeAttrValue value{};
    cuGraphKernelNodeGetAttribute(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &value);
    const unsigned cluster = std::max(value.clusterDim.x, 1U);
    const unsigned share = resident_blocks(params, function, cluster) / grids / cluster * cluster;
    blocks = std::min(params.gridDimX, share);
    if (blocks == params.gridDimX) continue;
    params.gridDimX = blocks;
    if (blocks == 0 || cuGraphKernelNodeSetParams(node, &params) != CUDA_SUCCESS) return 0;
  }
  return blocks;
}
