#include <cuda_runtime_api.h>
#include <sched.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "commd/error.h"
#include "daemon/executor/runner.h"
#include "kernels/all_reduce/cuda.h"
#include "kernels/core/trace_range.h"
#include "kernels/moe/cuda.h"
#include "kernels/relay/jobs.h"
#include "proto/platform/cuda_driver.h"

namespace commd::daemon {
namespace {

constexpr Polling kPolling{std::chrono::milliseconds(200), 4096};

/// Threads launch side by side, but each spins on a core, and beyond a few they queue in the
/// driver.
int launch_threads_per_gpu() {
  constexpr int kCoresPerThread = 4;
  constexpr int kMostThreads = 4;
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;
  return std::clamp(CPU_COUNT(&cores) / kCoresPerThread, 1, kMostThreads);
}

/// One GPU's streams, and the threads that launch on them.
class Gpu {
 public:
  explicit Gpu(int device) : device_(device) {}

  void prepare(int stream_index) {
    const gpu::DeviceScope scope(device_);
    can_launch_early_ = gpu::load_all_reduce_kernels();
    if (!event_) event_ = gpu::make_event();
    if (!streams_.at(stream_index)) streams_.at(stream_index) = gpu::make_stream();
    queues_.try_emplace(
        stream_index % threads_, [this](const Task& task) { launch(task); }, kPolling);
  }

  void submit(const Task& task) {
    if (task.persistent_words != lingerer_) recall();
    lingerer_ = task.linger ? task.persistent_words : nullptr;
    try {
      if (task.stream_slot.streams != stream_count_) change_stream_count(task.stream_slot.streams);
    } catch (const Error& error) {
      report_failure(task, error);
    }
    queues_.at(task.stream_slot.stream_index % threads_).push(task);
  }

  void drain() {
    recall();
    const gpu::DeviceScope scope(device_);
    for (const auto& stream : streams_) {
      if (stream) gpu::check_runtime(cudaStreamSynchronize(stream.get()), "finish its operations");
    }
  }

  /// After a fault in a kernel, every call on the context fails.
  void check_health() const {
    if (!streams_.front()) return;
    const gpu::DeviceScope scope(device_);
    const cudaError_t result = cudaStreamQuery(streams_.front().get());
    if (result != cudaErrorNotReady) gpu::check_runtime(result, "go on using a GPU");
  }

 private:
  /// A kernel that lingers leaves the streams to whoever comes next.
  void recall() {
    if (lingerer_ != nullptr) store_sys(std::exchange(lingerer_, nullptr)->recalled, 1U);
  }

  void launch(const Task& task) {
    // The thread serves only this GPU, so its context can stay current.
    thread_local const gpu::DeviceScope scope(device_);
    std::visit(
        [&](const auto& work) {
          launch(work, task, streams_.at(task.stream_slot.stream_index).get());
        },
        task.work);
  }

  void launch(AllReduceOp op, const Task& task, gpu::Stream stream) const {
    const TraceRange range(op.kind);
    op.programmatic_launch = op.may_cluster = can_launch_early_;
    if (task.linger)
      return launch_persistent(op, task.group, task.share, stream, task.completion, *task.linger);
    gpu::launch_all_reduce(op, task.group, task.share, stream, task.completion, task.arenas);
  }

  void launch(const MoeWork& work, const Task& task, gpu::Stream stream) const {
    const TraceRange range(work.op.kind);
    MoeOp op = work.op;
    op.programmatic_launch = can_launch_early_;
    gpu::launch_moe(op, work.plan, Half::kWhole, task.group, task.share, task.arenas, stream,
                    task.completion);
  }

  /// Each rank's grid is sized for its buffer's streams being all that run. So a buffer with
  /// another number of them must not start early on a stream that the last one left idle.
  void change_stream_count(int streams) {
    for (const auto& [thread, queue] : queues_) {
      while (!queue.idle()) std::this_thread::yield();
    }
    const gpu::DeviceScope scope(device_);
    for (int old_index = 0; old_index < stream_count_; ++old_index) {
      gpu::check_runtime(cudaEventRecord(event_.get(), streams_.at(old_index).get()),
                         "order streams");
      for (int stream_index = 0; stream_index < streams; ++stream_index) {
        gpu::check_runtime(cudaStreamWaitEvent(streams_.at(stream_index).get(), event_.get()),
                           "order streams");
      }
    }
    stream_count_ = streams;
  }

  int device_;
  int threads_ = launch_threads_per_gpu();
  int stream_count_ = 0;
  bool can_launch_early_ = false;
  PersistentWords* lingerer_ = nullptr;  // The last task's, if it may linger.
  std::array<std::shared_ptr<CUstream_st>, kMaxRanks> streams_;
  std::shared_ptr<CUevent_st> event_;
  std::map<int, TaskQueue> queues_;
};

class CudaRunner final : public Runner {
 public:
  void open(int device) override {
    const std::lock_guard lock(opened_.at(device).mutex);
    if (opened_.at(device).is_done) return;
    const gpu::DeviceScope scope(device);
    gpu::load_all_reduce_kernels();
    gpu::load_moe_kernels();
    gpu::load_probe_kernels();
    load_persistent_kernels();
    relay::load_jobs();
    opened_.at(device).is_done = true;
  }

  void prepare(StreamSlot stream_slot) override {
    gpus_.try_emplace(stream_slot.device, stream_slot.device)
        .first->second.prepare(stream_slot.stream_index);
  }
  void submit(const Task& task) override { gpus_.at(task.stream_slot.device).submit(task); }

  void drain(int device) noexcept override {
    try {
      gpus_.at(device).drain();
    } catch (const std::exception& error) {
      spdlog::error("GPU {}: {}", device, error.what());
    }
  }

  void check_health() override {
    for (const auto& [device, gpu] : gpus_) gpu.check_health();
  }

  [[nodiscard]] Polling polling() const override { return kPolling; }
  [[nodiscard]] bool posts_ring_doorbell() const override { return false; }

 private:
  struct Opened {
    std::mutex mutex;
    bool is_done = false;
  };

  std::vector<Opened> opened_{gpu::cuda_platform().devices().size()};
  std::map<int, Gpu> gpus_;
};

}  // namespace

std::unique_ptr<Runner> make_cuda_runner() { return std::make_unique<CudaRunner>(); }

}  // namespace commd::daemon
