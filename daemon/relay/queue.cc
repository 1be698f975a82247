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

Queue::Queue([[maybe_unused]] const Platform& platform, int device) : device_(device) {
#ifdef COMMD_CUDA
  if (platform.backend() != v1::BACKEND_CUDA) return;
  const gpu::DeviceScope scope(device);
  stream_ = gpu::make_stream();
  event_ = gpu::make_event();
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

void Queue::run(const AllReduceOp& op, const Group& group, [[maybe_unused]] const GpuShare& share,
                [[maybe_unused]] const Completion& completion) const {
#ifdef COMMD_CUDA
  select();
  if (stream_) return gpu::launch_all_reduce(op, group, share, stream_.get(), completion);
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

void Queue::follow([[maybe_unused]] const Queue& other) const {
#ifdef COMMD_CUDA
  if (!stream_) return;
  other.select();
  gpu::check_runtime(cudaEventRecord(other.event_.get(), other.stream_.get()), "order streams");
  select();
  gpu::check_runtime(cudaStreamWaitEvent(stream_.get(), other.event_.get()), "order streams");
#endif
}

void select_device([[maybe_unused]] const Platform& platform,
                   [[maybe_unused]] int device) noexcept {
#ifdef COMMD_CUDA
  if (platform.backend() == v1::BACKEND_CUDA) cudaSetDevice(device);
#endif
}

Pinned::Pinned(Platform& platform, int device, std::int64_t bytes)
    : mapping_(host_platform(), 0, in_host_pages(bytes),
               host_platform().allocate(0, in_host_pages(bytes))),
      exposed_(platform.expose(device, mapping_.base(), mapping_.bytes())) {}

}  // namespace commd::daemon
