#include "proto/platform/cuda_driver.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <vector>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "kernels/core/cuda_launch.h"

namespace commd::gpu {
namespace {

const char* describe(const Driver& api, CUresult result) {
  const char* text = nullptr;
  return api.cuGetErrorString(result, &text) == CUDA_SUCCESS ? text : "unknown error";
}

Driver load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    const std::string reason = dlerror();  // NOLINT(concurrency-mt-unsafe): it is per thread
    if (reason.starts_with("libcuda.so.1:"))
      throw NoGpu("no NVIDIA driver: libcuda.so.1 was not found");
    fail(ErrorCode::kUnavailable, "the NVIDIA driver cannot be loaded: {}", plain(reason));
  }
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr && !std::string_view(name).starts_with("cuMulticast"))
      fail(ErrorCode::kUnavailable, "the NVIDIA driver lacks {}; upgrade it", name);
  };
  Driver api;
#define COMMD_STRING(name) #name
#define COMMD_FIND(name) find(api.name, COMMD_STRING(name));
  COMMD_DRIVER_FUNCTIONS(COMMD_FIND)
  COMMD_MULTICAST_FUNCTIONS(COMMD_FIND)

  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    const std::string message =
        fmt::format("the NVIDIA driver did not start: {}", describe(api, result));
    if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY) throw NoGpu(message);
    throw Error(ErrorCode::kUnavailable, message);
  }
  int version = 0;
  api.cuDriverGetVersion(&version);
  if (version / 1000 < CUDA_VERSION / 1000) {
    fail(ErrorCode::kUnavailable,
         "the NVIDIA driver supports CUDA {}, but commd was built with CUDA {}; upgrade the driver "
         "or rebuild with an older toolkit",
         version / 1000, CUDA_VERSION / 1000);
  }
  return api;
}

/// Kept until the process exits, as the CUDA runtime keeps it.
CUcontext primary_context(int ordinal) {
  static auto& contexts =
      *new std::vector<std::atomic<CUcontext>>(cuda_platform().devices().size());
  std::atomic<CUcontext>& known = contexts.at(ordinal);
  if (known == nullptr) {
    CUdevice device = 0;
    CUcontext context = nullptr;
    check(driver().cuDeviceGet(&device, ordinal), "find a device");
    check(driver().cuDevicePrimaryCtxRetain(&context, device), "open a context");
    known = context;
  }
  return known;
}

}  // namespace

const Driver& driver() {
  static const Driver api = load_driver();
  return api;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorCode::kOutOfMemory : ErrorCode::kInternal,
       "CUDA could not {}: {}", action, describe(driver(), result));
}

std::optional<int> current_device() {
  CUdevice device = 0;
  return driver().cuCtxGetDevice(&device) == CUDA_SUCCESS ? std::optional(device) : std::nullopt;
}

int current_or_first_choice(int preferred) {
  if (const std::optional<int> current = current_device()) return *current;
  static const int first_choice = preferred;
  check_runtime(cudaSetDevice(first_choice), "select a GPU");
  return first_choice;
}

DeviceScope::DeviceScope(int device) : api_(driver()) {
  CUcontext wanted = primary_context(device);
  CUcontext current = nullptr;
  api_.cuCtxGetCurrent(&current);
  if (current == wanted) return;
  check(api_.cuCtxPushCurrent(wanted), "switch context");
  pushed_ = true;
}

DeviceScope::~DeviceScope() {
  CUcontext popped = nullptr;
  if (pushed_) api_.cuCtxPopCurrent(&popped);
}

void quietly_on(int device, const std::function<void()>& action) noexcept {
  try {
    const DeviceScope scope(device);
    const BesideCaptures beside;
    action();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the context is already gone
  }
}

std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  check_runtime(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return own_on_device(stream, cudaStreamDestroy);
}

std::shared_ptr<CUstream_st> make_side_stream() {
  int lowest = 0;
  int highest = 0;
  cudaStream_t stream = nullptr;
  check_runtime(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "create a stream");
  check_runtime(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
                "create a stream");
  return own_on_device(stream, cudaStreamDestroy);
}

std::shared_ptr<CUevent_st> make_event() {
  cudaEvent_t event = nullptr;
  check_runtime(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return own_on_device(event, cudaEventDestroy);
}

}  // namespace commd::gpu
