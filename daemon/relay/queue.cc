#include "daemon/relay/queue.h"

#include <cstring>

#include "kernels/all_reduce/host.h"

#ifdef COMMD_CUDA
#include <cuda_runtime_api.h>

#include "kernels/all_reduce/cuda.h"
#include "proto/platform/cuda_driver.h"
#endif

namespace commd::daemon {
namespace {

std::int64_t in_host_pages(std::int64_t bytes) {
  return round_up(bytes, host_platform().granularity());
}

}  // namespace

Queue::Queue([[maybe_unused]] const Platform& platform, int device, [[maybe_unused]] bool urgent)
    : device_(device) {
#ifdef COMMD_CUDA
  if (platform.backend() != v1::BACKEND_CUDA) return;
  const gpu::DeviceScope scope(device);
  stream_ = urgent ? gpu::make_side_stream() : gpu::make_stream();
#endif
}

void Queue::select() const {
#ifdef COMMD_CUDA
  if (stream_) gpu::check_runtime(cudaSetDevice(device_), "select a GPU");
#endif
}

bool Queue::is_idle() const {
#ifdef COMMD_CUDA
  if (!stream_) return true;
  select();
  const cudaError_t result = cudaStreamQuery(stream_.get());
  if (result == cudaErrorNotReady) return false;
  gpu::check_runtime(result, "run a relayed operation");
#endif
  return true;
}

void Queue::run(const relay::Job& job) const {
#ifdef COMMD_CUDA
  select();
  if (stream_) return relay::launch_job(job, stream_.get());
#endif
  relay::run_on_host(job);
}

void Queue::run(const AllReduceOp& op, const Group& group,
                [[maybe_unused]] const GpuShare& share) const {
#ifdef COMMD_CUDA
  select();
  if (stream_) return gpu::launch_all_reduce(op, group, share, stream_.get());
#endif
  host::run_all_reduce(op, group);
}

void Queue::copy(std::byte* to, const std::byte* from, std::int64_t bytes) const {
  if (bytes == 0) return;
#ifdef COMMD_CUDA
  select();
  if (stream_) {
    return gpu::check_runtime(
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_.get()), "copy rows");
  }
#endif
  std::memcpy(to, from, bytes);
}

std::shared_ptr<void> Queue::record([[maybe_unused]] const std::function<void()>& enqueue) const {
#ifdef COMMD_CUDA
  if (!stream_) return nullptr;
  select();
  gpu::check_runtime(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed),
                     "capture");
  std::exception_ptr problem;
  try {
    enqueue();
  } catch (const Error&) {
    problem = std::current_exception();
  }
  cudaGraph_t captured = nullptr;
  const cudaError_t result = cudaStreamEndCapture(stream_.get(), &captured);
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph(captured, cudaGraphDestroy);
  if (problem) std::rethrow_exception(problem);
  gpu::check_runtime(result, "capture");
  cudaGraphExec_t instance = nullptr;
  gpu::check_runtime(cudaGraphInstantiate(&instance, captured), "instantiate a graph");
  return gpu::own_on_device(instance, cudaGraphExecDestroy);
#else
  return nullptr;
#endif
}

void Queue::replay([[maybe_unused]] const std::shared_ptr<void>& graph) const {
#ifdef COMMD_CUDA
  select();
  gpu::check_runtime(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph.get()), stream_.get()),
                     "replay a graph");
#endif
}

void select_device([[maybe_unused]] const Platform& platform,
                   [[maybe_unused]] int device) noexcept {
#ifdef COMMD_CUDA
  if (platform.backend() == v1::BACKEND_CUDA) cudaSetDevice(device);
#endif
}

Pinned::Pinned(const Site& site, std::int64_t bytes)
    : executor_(site.executor),
      mapping_(host_platform(), 0, in_host_pages(bytes),
               host_platform().allocate(0, in_host_pages(bytes))) {
  const auto paused = executor_.pause();
  exposed_ = site.platform.expose(site.devices.front(), mapping_.base(), mapping_.bytes());
}

Pinned::~Pinned() {
  const auto paused = executor_.pause();
  exposed_.reset();
}

}  // namespace commd::daemon
