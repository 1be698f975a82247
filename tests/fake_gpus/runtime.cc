// The calls of the CUDA runtime that commd makes, and those that nvcc writes for its kernels.
#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <fmt/core.h>

#include <cstring>
#include <future>
#include <map>
#include <set>
#include <thread>

#include "tests/fake_gpus/node.h"
#include "tests/fake_gpus/streams.h"

struct CUevent_st {
  int gpu;
  std::shared_future<void> reached{};
};
struct CUgraph_st {
  int gpu;
  std::vector<fake::Work> steps;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

using fake::current_gpu;
using fake::Stream;

struct Kernels {
  std::mutex mutex;
  std::map<const void*, std::string> names;
  std::map<int, std::set<const void*>> loaded;  // By GPU.
};

Kernels& kernels() {
  static Kernels& only = *new Kernels;
  return only;
}

thread_local cudaStream_t launch_stream = nullptr;

cudaError_t launch(const void* kernel, void** arguments, cudaStream_t handle) {
  Stream& stream = Stream::of(handle, "a launch");
  std::unique_lock lock(kernels().mutex);
  const std::string name = kernels().names.at(kernel);
  // A lazy load can wait for a kernel that is spinning.
  if (!kernels().loaded[stream.gpu].contains(kernel))
    fake::report("violation", name + " was not loaded ahead");
  lock.unlock();
  fake::report("launch", fmt::format("{} {}", stream.gpu, name));
  stream.enqueue(fake::act_out(name, arguments, stream.gpu));
  return cudaSuccess;
}

template <class Object>
Object& on_own_gpu(Object* object, const char* caller) {
  if (object->gpu != current_gpu(caller))
    fake::report("violation", fmt::format("{} got another GPU's object", caller));
  return *object;
}

template <class Object>
cudaError_t destroy(Object* object, const char* caller) {
  delete &on_own_gpu(object, caller);
  return cudaSuccess;
}

template <class Out, class Value>
cudaError_t answer(Out* out, Value value) {
  if (out != nullptr) *out = static_cast<Out>(value);
  return cudaSuccess;
}

cudaError_t make_stream(cudaStream_t* stream) {
  return answer(stream, static_cast<void*>(&Stream::make(current_gpu("cudaStreamCreate"))));
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

void** __cudaRegisterFatBinary(void* /*code*/) {
  static void* handle = nullptr;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}
void __cudaUnregisterFatBinary(void** /*handle*/) {}
char __cudaInitModule(void** /*handle*/) { return 0; }

void __cudaRegisterFunction(void** /*handle*/, const void* kernel, char* /*symbol*/,
                            const char* mangled) {
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  const std::lock_guard lock(kernels().mutex);
  kernels().names[kernel] = name ? name.get() : mangled;
}

unsigned __cudaPushCallConfiguration(dim3 /*grid*/, dim3 /*block*/, std::size_t /*shared*/,
                                     cudaStream_t stream) {
  launch_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* /*grid*/, dim3* /*block*/, std::size_t* /*shared*/,
                                       cudaStream_t* stream) {
  return answer(stream, launch_stream);
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  return answer(handle, kernel);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 /*grid*/, dim3 /*block*/, void** arguments,
                               std::size_t /*shared*/, cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 /*grid*/, dim3 /*block*/, void** arguments,
                             std::size_t /*shared*/, cudaStream_t stream) {
  return launch(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return launch(kernel, arguments, config->stream);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  // NCCL selects its communicator's device itself.
  reinterpret_cast<Stream*>(stream)->enqueue([=] { function(data); });
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  const int gpu = current_gpu(__func__);
  if (const int error = fake::number_setting("LOAD_ERROR")) return static_cast<cudaError_t>(error);
  std::unique_lock lock(kernels().mutex);
  const bool is_first = kernels().loaded[gpu].empty();
  kernels().loaded[gpu].insert(kernel);
  lock.unlock();
  if (is_first) {
    fake::report("loading", std::to_string(gpu));
    std::this_thread::sleep_for(std::chrono::milliseconds(fake::number_setting("LOAD_MS")));
  }
  return answer(&attributes->ptxVersion, 90);
}

cudaError_t cudaGetDevice(int* ordinal) {
  return answer(ordinal, fake::context_stack().empty() ? 0 : fake::context_stack().back());
}

cudaError_t cudaSetDevice(int ordinal) {
  if (!fake::open_context(ordinal)) return cudaErrorMemoryAllocation;
  std::vector<int>& stack = fake::context_stack();
  (stack.empty() ? stack.emplace_back() : stack.back()) = ordinal;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "unknown error";
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  current_gpu(__func__);
  return answer(highest, *lowest = 0);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return make_stream(stream);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  return make_stream(stream);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  Stream::of(stream, __func__);
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  return answer(id, reinterpret_cast<std::uintptr_t>(&Stream::of(stream, __func__)));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return Stream::of(stream, __func__).is_idle() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Stream::of(stream, __func__).synchronize();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st{current_gpu(__func__)};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return destroy(event, __func__); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Stream& stream = Stream::of(handle, __func__);
  if (stream.captured) return cudaSuccess;
  const auto reached = std::make_shared<std::promise<void>>();
  const std::lock_guard lock(kernels().mutex);
  on_own_gpu(event, __func__).reached = reached->get_future();
  stream.enqueue([reached] { reached->set_value(); });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::lock_guard lock(kernels().mutex);
  const std::shared_future<void>& reached = on_own_gpu(event, __func__).reached;
  const bool is_due =
      reached.valid() && reached.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  return is_due ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const std::lock_guard lock(kernels().mutex);
  if (event->reached.valid())
    Stream::of(stream, __func__).enqueue([reached = event->reached] { reached.wait(); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t handle) {
  Stream& stream = Stream::of(handle, __func__);
  fake::require_access(stream.gpu, to, "the memory to fill");
  // No kernel here reads a slot's payload, and filling it would take real memory.
  stream.enqueue([=] { std::memset(to, value, std::min<std::size_t>(bytes, 2 << 20)); });
  return cudaSuccess;
}

// ThreadSanitizer would take a copy of words that a kernel is changing for a race.
[[gnu::no_sanitize("thread")]] static void copy_bytes(volatile char* to, const volatile char* from,
                                                      std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; ++at) to[at] = from[at];
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t handle) {
  Stream& stream = Stream::of(handle, __func__);
  const std::array<const void*, 2> ends{to, from};
  for (const void* end : ends) {
    const std::optional<fake::Range> range = fake::find_range(end);
    if (range && range->owner != fake::kNoGpu)
      fake::require_access(stream.gpu, end, "the memory to copy");
  }
  stream.enqueue(
      [=] { copy_bytes(static_cast<char*>(to), static_cast<const char*>(from), bytes); });
  // Pageable memory may be reused as soon as this returns.
  if (!fake::find_range(from) && !stream.captured) stream.synchronize();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, Stream::of(stream, __func__).captured ? cudaStreamCaptureStatusActive
                                                              : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     std::size_t* /*count*/) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  Stream::of(stream, __func__).captured.emplace();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  Stream& stream = Stream::of(handle, __func__);
  if (!stream.captured) return cudaErrorIllegalState;
  *graph = new CUgraph_st{stream.gpu, std::move(*stream.captured)};
  stream.captured.reset();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *instance = new CUgraphExec_st{on_own_gpu(graph, __func__)};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  for (const fake::Work& step : on_own_gpu(instance, __func__).steps)
    Stream::of(stream, __func__).enqueue(step);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return destroy(graph, __func__); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) { return destroy(instance, __func__); }

// A graph here keeps no user object, so each goes at once.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* /*object*/, void* data, cudaHostFn_t release,
                                 unsigned /*count*/, unsigned /*flags*/) {
  release(data);
  return cudaSuccess;
}
cudaError_t cudaUserObjectRelease(cudaUserObject_t /*object*/, unsigned /*count*/) {
  return cudaSuccess;
}
cudaError_t cudaGraphRetainUserObject(cudaGraph_t /*graph*/, cudaUserObject_t /*object*/,
                                      unsigned /*count*/, unsigned /*flags*/) {
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
