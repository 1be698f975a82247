// The CUDA driver, loaded at run time so that one binary starts on any machine.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>

#include "proto/platform/platform.h"

namespace commd::gpu {

#define COMMD_DRIVER_FUNCTIONS(X)   \
  X(cuCtxGetCurrent)                \
  X(cuCtxGetDevice)                 \
  X(cuCtxPopCurrent)                \
  X(cuCtxPushCurrent)               \
  X(cuCtxSynchronize)               \
  X(cuDeviceCanAccessPeer)          \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDeviceGetCount)               \
  X(cuDeviceGetName)                \
  X(cuDeviceGetUuid_v2)             \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuDeviceTotalMem)               \
  X(cuDriverGetVersion)             \
  X(cuGetErrorString)               \
  X(cuInit)                         \
  X(cuMemAddressFree)               \
  X(cuMemAddressReserve)            \
  X(cuMemCreate)                    \
  X(cuMemExportToShareableHandle)   \
  X(cuMemGetAllocationGranularity)  \
  X(cuMemHostGetDevicePointer)      \
  X(cuMemHostRegister)              \
  X(cuMemHostUnregister)            \
  X(cuMemImportFromShareableHandle) \
  X(cuMemMap)                       \
  X(cuMemRelease)                   \
  X(cuMemSetAccess)                 \
  X(cuMemUnmap)                     \
  X(cuStreamWaitValue32)            \
  X(cuThreadExchangeStreamCaptureMode)

/// Null in a driver that is too old to have them.
#define COMMD_MULTICAST_FUNCTIONS(X) \
  X(cuMulticastAddDevice)            \
  X(cuMulticastBindAddr)             \
  X(cuMulticastCreate)               \
  X(cuMulticastGetGranularity)       \
  X(cuMulticastUnbind)

/// cuda.h renames some functions to their current version, both here and where they are called.
struct Driver {
#define COMMD_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  COMMD_DRIVER_FUNCTIONS(COMMD_DECLARE)
  COMMD_MULTICAST_FUNCTIONS(COMMD_DECLARE)
#undef COMMD_DECLARE
};

/// Loads and initialises the driver on first use. Throws kUnavailable if that fails.
const Driver& driver();

void check(CUresult result, const char* action);

Platform& cuda_platform();

/// The device of the calling thread's context, if it has one.
std::optional<int> current_device();

/// The calling thread's device. A thread with none is given the first that this process has
/// `preferred`, so that its later buffers and its framework's tensors are there too.
int current_or_first_choice(int preferred);

/// Makes a device's primary context, which frameworks use too, current until the scope ends.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  const Driver& api_;
  bool pushed_ = false;
};

/// Until the scope ends, this thread may synchronise and map without breaking a graph capture that
/// is under way. Needs a current context.
class BesideCaptures {
 public:
  BesideCaptures() { exchange(); }
  ~BesideCaptures() { exchange(); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;

 private:
  void exchange() { api_.cuThreadExchangeStreamCaptureMode(&mode_); }

  const Driver& api_ = driver();
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Runs cleanup on `device`. It has nobody to report to.
void quietly_on(int device, const std::function<void()>& action) noexcept;

/// Owns an object of the current device, and destroys it there. In a thread with no context, the
/// runtime would open one on device 0, which takes 530 MiB for good.
template <class Object, class Destroy>
std::shared_ptr<Object> own_on_device(Object* object, Destroy destroy) {
  return {object, [destroy, device = current_device().value_or(0)](Object* owned) {
            quietly_on(device, [&] { destroy(owned); });
          }};
}

// On the current device. The stream does not wait for the default stream.
std::shared_ptr<CUstream_st> make_stream();
/// For work that should not queue behind a kernel that is waiting for a peer: the highest priority.
std::shared_ptr<CUstream_st> make_side_stream();
std::shared_ptr<CUevent_st> make_event();

}  // namespace commd::gpu
