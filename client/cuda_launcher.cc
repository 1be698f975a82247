#include <cuda_runtime_api.h>

#include "client/launcher.h"
#include "client/staging.h"
#include "kernels/all_reduce/cuda.h"
#include "proto/ipc/cuda_driver.h"

namespace commd::client {
namespace {

using gpu::check_runtime;
using gpu::Stream;

/// Makes a call wait for the last one, if that was on another stream. It cannot see graph replays;
/// the kernels refuse those if they overlap.
class StreamOrder {
 public:
  template <class Enqueue>
  void run(Stream stream, bool keep_adjacent, Enqueue enqueue) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    check_runtime(cudaStreamGetCaptureInfo(stream, &status, &capture), "inspect the stream");
    const bool capturing = status != cudaStreamCaptureStatusNone;
    if (!capturing) capture = 0;

    Last& last = capturing ? captured_ : eager_;
    // The per-thread stream has one handle but is a different stream in each thread.
    if (last.recorded && last.capture == capture && (last.stream != stream || stream == cudaStreamPerThread)) {
      check_runtime(cudaStreamWaitEvent(stream, last.event.get()), "order two streams");
    }
    enqueue();
    // Recorded now, since the stream may be destroyed before the next call. But an event between
    // two kernels would undo programmatic dependent launch.
    last.recorded = capturing || !keep_adjacent;
    last.stream = stream;
    last.capture = capture;
    if (last.recorded) check_runtime(cudaEventRecord(last.event.get(), stream), "record an event");
  }

 private:
  struct Last {
    std::shared_ptr<CUevent_st> event = gpu::make_event();
    Stream stream = nullptr;
    unsigned long long capture = 0;
    bool recorded = false;
  };

  Last eager_;
  Last captured_;
};

/// Built with the rank's context current.
class CudaLauncher final : public Launcher {
 public:
  CudaLauncher(const RankMemory& memory, DType dtype) : memory_(memory) {
    gpu::load_gate_kernels();
    if (memory.is_inline()) {
      can_launch_early_ = gpu::load_all_reduce_kernels(dtype);
    } else {
      gpu::load_handoff_kernels();
    }
  }

  void run(const AllReduceOp& call, void* handle) override {
    const gpu::DeviceScope scope(memory_.device);
    auto* stream = static_cast<Stream>(handle);
    AllReduceOp op = call;
    op.programmatic_launch = call.programmatic_launch && can_launch_early_;
    order_.run(stream, op.programmatic_launch, [&] {
      if (memory_.is_inline()) return gpu::launch_all_reduce(op, memory_.group, memory_.share, stream);
      for_each_handoff(*memory_.arena, op, memory_.waits_on_stream, [&](const Handoff& handoff) {
        gpu::launch_handoff(handoff, memory_.group, memory_.page.device(), stream);
      });
    });
  }

  void reject(void* handle) override {
    const gpu::DeviceScope scope(memory_.device);
    auto* stream = static_cast<Stream>(handle);
    order_.run(stream, false, [&] { gpu::launch_rejection(memory_.group, stream); });
  }

  bool close_gate() override {
    const gpu::DeviceScope scope(memory_.device);
    // Or synchronising here would break a capture that another thread has under way.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const int rank = memory_.group.rank;
    gpu::launch_gate_closer(memory_.group.gate, &memory_.group.status->ranks[rank].drained, side_stream_.get());
    check_runtime(cudaStreamSynchronize(side_stream_.get()), "close the gate");
    return load_shared(memory_.status().ranks[rank].drained) != 0;
  }

  /// Graphs may be replaying on streams that this library has never seen.
  void drain() override {
    const gpu::DeviceScope scope(memory_.device);
    gpu::check(gpu::driver().cuCtxSynchronize(), "finish the buffer's operations");
  }

 private:
  const RankMemory& memory_;
  bool can_launch_early_ = false;
  StreamOrder order_;
  std::shared_ptr<CUstream_st> side_stream_ = gpu::make_stream();
};

}  // namespace

std::unique_ptr<Launcher> make_cuda_launcher(const RankMemory& memory, DType dtype) {
  const gpu::DeviceScope scope(memory.device);
  return std::make_unique<CudaLauncher>(memory, dtype);
}

}  // namespace commd::client
