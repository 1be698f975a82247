#include <cuda_runtime_api.h>

#include <chrono>
#include <future>
#include <optional>
#include <thread>

#include "client/launch/launcher.h"
#include "client/launch/staging.h"
#include "commd/error.h"
#include "kernels/all_reduce/cuda.h"
#include "kernels/base/interruption.h"
#include "kernels/base/sleep.h"
#include "kernels/moe/cuda.h"
#include "kernels/router/cuda.h"
#include "proto/platform/cuda_driver.h"

namespace commd::client {
namespace {

using gpu::check_runtime;
using gpu::Stream;

bool is_done(cudaError_t query) {
  if (query != cudaErrorNotReady) check_runtime(query, "run the buffer's operations");
  return query == cudaSuccess;
}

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
    enqueue(capturing);
    // Recorded now, since the stream may be destroyed before the next call.
    check_runtime(cudaEventRecord(last.event.get(), stream), "record an event");
    last.stream = stream;
    last.id = id;
  }

  [[nodiscard]] cudaEvent_t last_eager_event() const { return eager_.event.get(); }

 private:
  struct Last {
    std::shared_ptr<CUevent_st> event = gpu::make_event();
    Stream stream = nullptr;
    std::optional<unsigned long long> id;  // Of the capture, or else of the stream.
  };

  Last eager_;
  Last captured_;
};

/// Makes a graph that `stream` is capturing count among `captures` until it, and every instance of
/// it, is destroyed.
class CaptureNotes {
 public:
  void note(Stream stream, LiveGraphs& live_graphs, const LiveGraphs::Extent& extent) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    cudaGraph_t graph = nullptr;
    check_runtime(cudaStreamGetCaptureInfo(stream, &status, &id, &graph), "inspect the stream");
    const bool noted = id == id_ && extent.bytes <= last_.bytes &&
                       extent.served_slot_bytes <= last_.served_slot_bytes;
    if (status != cudaStreamCaptureStatusActive || noted) return;

    using Held = std::shared_ptr<const LiveGraphs::Extent>;
    auto held = std::make_unique<Held>(live_graphs.add(extent));
    cudaUserObject_t object = nullptr;
    check_runtime(cudaUserObjectCreate(
                      &object, held.get(), [](void* owned) { delete static_cast<Held*>(owned); }, 1,
                      cudaUserObjectNoDestructorSync),
                  "follow a graph");
    [[maybe_unused]] const Held* owned_by_object = held.release();
    const cudaError_t result = cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
    if (result != cudaSuccess) cudaUserObjectRelease(object);
    check_runtime(result, "follow a graph");
    id_ = id;
    last_ = extent;
  }

 private:
  std::optional<unsigned long long> id_;
  LiveGraphs::Extent last_;
};

/// Keeps SharedPage::gates and loads up to date until told to stop, and once more then. It has a
/// thread to itself, since a call into the driver can wait on a stream that only the watchdog can
/// release.
void keep_showing_gate(const std::stop_token& stop, const RankMemory& memory) {
  constexpr std::chrono::milliseconds kInterval{20};
  try {
    for (bool last = false; !last;) {
      last = !sleep_unless_stopped(stop, kInterval);
      memory.platform.copy(memory.device, &memory.page.host().gates[memory.group.rank],
                           memory.group.gate, sizeof(Gate));
      if (!memory.is_moe()) continue;
      const auto [first, count] = memory.own_loads(memory.counted_experts());
      memory.platform.copy(memory.device, memory.page.host().loads.words + first,
                           memory.group.loads + first,
                           count * std::int64_t{sizeof *memory.group.loads});
    }
  } catch (const Error&) {
    return;  // The GPU has failed, as every call will say.
  }
}

/// Built with the rank's context current.
class CudaLauncher final : public Launcher {
 public:
  explicit CudaLauncher(RankMemory& memory) : memory_(memory) {
    gpu::load_gate_kernels();
    if (memory.is_moe()) {
      gpu::load_router_kernel();
      can_launch_early_ = gpu::load_moe_kernels();
    } else if (memory.is_inline()) {
      can_launch_early_ = gpu::load_all_reduce_kernels();
    }
    if (!memory.is_inline()) can_launch_early_ = gpu::load_handoff_kernels();
  }

  bool run(const AllReduceOp& call, const Capacity& capacity, void* handle) override {
    const gpu::DeviceScope scope(memory_.device);
    auto* stream = static_cast<Stream>(handle);
    AllReduceOp op = call;
    op.programmatic_launch = call.programmatic_launch && can_launch_early_;
    op.may_cluster = can_launch_early_;
    order_.run(stream, [&](bool capturing) {
      const auto note = [&](std::int64_t extent_bytes) {
        notes_.note(stream, memory_.live_graphs, {extent_bytes, op.signature(op.algorithm, 0)});
      };
      if (memory_.is_inline()) {
        if (capturing) note(slot_extent(op, capacity.slot_bytes));
        return gpu::launch_all_reduce(op, memory_.group_for(capacity), memory_.share, stream, {},
                                      memory_.arenas_for(capacity));
      }
      for_each_handoff(memory_, capacity, op, [&](const Handoff& handoff) {
        if (capturing) note(handoff.extent_bytes);
        gpu::launch_handoff(handoff, memory_.group, memory_.page.device(), stream);
      });
    });
    return true;
  }

  bool run(const MoeCall& call, Half half, void* handle) override {
    const gpu::DeviceScope scope(memory_.device);
    auto* stream = static_cast<Stream>(handle);
    MoeOp op = call.op;
    op.programmatic_launch = op.programmatic_launch && can_launch_early_;
    order_.run(stream, [&](bool capturing) {
      if (!call.handoff) {
        if (!capturing && half != Half::kReceive) catch_up_with_mask(stream);
        if (capturing)
          notes_.note(stream, memory_.live_graphs, {call.plan.extent_bytes, op.signature(0)});
        return gpu::launch_moe(op, call.plan, half, call.group, memory_.share, call.arenas, stream);
      }
      Handoff handoff = *call.handoff;
      handoff.programmatic_launch = op.programmatic_launch;
      if (capturing)
        notes_.note(stream, memory_.live_graphs,
                    {handoff.extent_bytes, op.signature(0), call.plan.extent_bytes});
      gpu::launch_handoff(handoff, memory_.group, memory_.page.device(), stream, half);
    });
    return true;
  }

  bool run(const TokenCountsOp& op, void* stream) override {
    const gpu::DeviceScope scope(memory_.device);
    gpu::launch_token_counts(op, memory_.group, static_cast<Stream>(stream));
    return true;
  }

  void poison_outputs(const MoeOp& op, void* handle) override {
    const gpu::DeviceScope scope(memory_.device);
    auto* stream = static_cast<Stream>(handle);
    order_.run(stream, [&](bool) {
      for (int operand = MoeOp::kOutput; operand < MoeOp::kOperands; ++operand) {
        if (op.at[operand] == nullptr) continue;
        check_runtime(
            cudaMemsetAsync(op.at[operand], op.poison(operand), op.poisoned_bytes(operand), stream),
            "poison the outputs");
      }
    });
  }

  void write(void* to, std::span<const std::int32_t> from, void* stream) override {
    const gpu::DeviceScope scope(memory_.device);
    check_runtime(cudaMemcpyAsync(to, from.data(), from.size_bytes(), cudaMemcpyHostToDevice,
                                  static_cast<Stream>(stream)),
                  "write a table");
  }

  void read_mask(std::int32_t* masked, void* stream) override {
    const gpu::DeviceScope scope(memory_.device);
    gpu::launch_mask_query(memory_.group, masked, static_cast<Stream>(stream));
  }

  void follow(void* stream) override {
    const gpu::DeviceScope scope(memory_.device);
    order_.run(static_cast<Stream>(stream), [](bool) {});
  }

  void reject(void* handle) override {
    const gpu::DeviceScope scope(memory_.device);
    auto* stream = static_cast<Stream>(handle);
    order_.run(stream, [&](bool) { gpu::launch_rejection(memory_.group, stream); });
  }

  /// A stream that is not valid is left for run() to report.
  [[nodiscard]] bool is_capturing(void* stream) const override {
    const gpu::DeviceScope scope(memory_.device);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    return cudaStreamIsCapturing(static_cast<Stream>(stream), &status) == cudaSuccess &&
           status != cudaStreamCaptureStatusNone;
  }

  [[nodiscard]] bool fits(const AllReduceOp& op, const Capacity& capacity) const override {
    return memory_.is_inline() ? slot_extent(op, Slot::kMaxBytes) <= capacity.slot_bytes
                               : op.tokens <= rows_per_handoff(capacity, op);
  }

  [[nodiscard]] bool has_queued_calls() const override {
    const gpu::DeviceScope scope(memory_.device);
    const gpu::BesideCaptures beside;
    return !is_done(cudaEventQuery(order_.last_eager_event()));
  }

  /// The side stream may share a hardware queue with one that waits for a peer, hence the timeout.
  std::uint64_t order_gate(GateOrder order) override {
    constexpr std::chrono::seconds kTimeout{1};
    const gpu::DeviceScope scope(memory_.device);
    const gpu::BesideCaptures beside;
    const std::lock_guard lock(side_mutex_);
    // A stream that loses its wake to this makes the restart fail, and is then woken again.
    std::uint32_t* wake = &memory_.page.device()->mailboxes[memory_.group.rank].wake;
    gpu::launch_gate_order(memory_.group, order, side_stream_.get(),
                           order.action == GateOrder::kRestart ? wake : nullptr);
    if (order.action == GateOrder::kUnguard || order.action == GateOrder::kFollowMask) return 0;
    const auto deadline = std::chrono::steady_clock::now() + kTimeout;
    while (!is_done(cudaStreamQuery(side_stream_.get()))) {
      if (std::chrono::steady_clock::now() > deadline) return GateOrder::kBusy;
      std::this_thread::yield();
    }
    return load_sys(memory_.own_status().gate_answer);
  }

  void synchronize(void* stream) override {
    const gpu::DeviceScope scope(memory_.device);
    const auto spin_until = std::chrono::steady_clock::now() + Interruption::kInterval;
    while (!is_done(cudaStreamQuery(static_cast<Stream>(stream)))) {
      if (std::chrono::steady_clock::now() < spin_until) continue;
      Interruption::check();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  /// Graphs may be replaying on streams that this library has never seen. The driver's wait for
  /// those cannot be ended, so it has a thread that can be left behind.
  bool drain() override {
    std::packaged_task<CUresult()> wait([device = memory_.device] {
      const gpu::DeviceScope scope(device);
      return gpu::driver().cuCtxSynchronize();
    });
    std::future<CUresult> waited = wait.get_future();
    std::thread(std::move(wait)).detach();
    while (waited.wait_for(Interruption::kInterval) != std::future_status::ready)
      Interruption::check();
    const CUresult result = waited.get();
    if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) return false;
    gpu::check(result, "finish the buffer's operations");
    return true;
  }

 private:
  /// So that a call made after a mask is never spoiled by it.
  void catch_up_with_mask(Stream stream) {
    if (!memory_.group.elastic) return;
    const std::uint64_t rank_mask = memory_.status().rank_mask().bits;
    if (std::exchange(followed_mask_, rank_mask) != rank_mask)
      gpu::launch_gate_order(memory_.group, {GateOrder::kFollowMask}, stream);
  }

  [[nodiscard]] std::int64_t slot_extent(const AllReduceOp& op, std::int64_t slot_bytes) const {
    return gpu::extent_bytes(
        gpu::make_plan(op, memory_.group_for({.slot_bytes = slot_bytes}), memory_.share));
  }

  RankMemory& memory_;
  bool can_launch_early_ = false;
  std::uint64_t followed_mask_ = 0;
  StreamOrder order_;
  CaptureNotes notes_;
  std::mutex side_mutex_;
  std::shared_ptr<CUstream_st> side_stream_ = gpu::make_side_stream();
  std::jthread copier_{[this](const std::stop_token& stop) { keep_showing_gate(stop, memory_); }};
};

}  // namespace

std::unique_ptr<Launcher> make_cuda_launcher(RankMemory& memory) {
  const gpu::DeviceScope scope(memory.device);
  return std::make_unique<CudaLauncher>(memory);
}

}  // namespace commd::client
