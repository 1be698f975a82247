#include <cuda_runtime_api.h>

#include <optional>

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
  void run(Stream stream, Enqueue enqueue) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    check_runtime(cudaStreamGetCaptureInfo(stream, &status, &id), "inspect the stream");
    const bool capturing = status != cudaStreamCaptureStatusNone;
    // A handle can be reused, or mean another stream in another thread. An id cannot.
    if (!capturing) check_runtime(cudaStreamGetId(stream, &id), "inspect the stream");

    Last& last = capturing ? captured_ : eager_;
    if (last.id && (capturing ? last.id == id && last.stream != stream : last.id != id)) {
      check_runtime(cudaStreamWaitEvent(stream, last.event.get()), "order two streams");
    }
    enqueue();
    // Recorded now, since the stream may be destroyed before the next call.
    check_runtime(cudaEventRecord(last.event.get(), stream), "record an event");
    last.stream = stream;
    last.id = id;
  }

 private:
  struct Last {
    std::shared_ptr<CUevent_st> event = gpu::make_event();
    Stream stream = nullptr;
    std::optional<unsigned long long> id;  // Of the capture, or else of the stream.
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
    order_.run(stream, [&] {
      if (memory_.is_inline())
        return gpu::launch_all_reduce(op, memory_.group, memory_.share, stream);
      for_each_handoff(*memory_.arena, op, memory_.waits_on_stream, [&](const Handoff& handoff) {
        gpu::launch_handoff(handoff, memory_.group, memory_.page.device(), stream);
      });
    });
  }

  void reject(void* handle) override {
    const gpu::DeviceScope scope(memory_.device);
    auto* stream = static_cast<Stream>(handle);
    order_.run(stream, [&] { gpu::launch_rejection(memory_.group, stream); });
  }

  bool close_gate() override {
    const gpu::DeviceScope scope(memory_.device);
    const int rank = memory_.group.rank;
    gpu::launch_gate_closer(memory_.group.gate, &memory_.group.status->ranks[rank].drained,
                            side_stream_.get());
    // Or synchronising here would break a capture that is under way.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cudaError_t result = cudaStreamSynchronize(side_stream_.get());
    cudaThreadExchangeStreamCaptureMode(&mode);
    check_runtime(result, "close the gate");
    return load_shared(memory_.status().ranks[rank].drained) != 0;
  }

  /// Graphs may be replaying on streams that this library has never seen.
  bool drain() override {
    const gpu::DeviceScope scope(memory_.device);
    const CUresult result = gpu::driver().cuCtxSynchronize();
    if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) return false;
    gpu::check(result, "finish the buffer's operations");
    return true;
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
