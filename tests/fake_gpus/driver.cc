// The calls of libcuda that commd makes. Device memory is a memfd whose name has its GPU.
#include <cuda.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <span>

#include "tests/fake_gpus/node.h"
#include "tests/fake_gpus/streams.h"

// NOLINTBEGIN(performance-no-int-to-ptr,readability-inconsistent-declaration-parameter-name)
namespace {

using fake::context_stack;
using fake::visible_gpus;

constexpr std::size_t kGranularity = 2 << 20;

struct Allocation {
  int fd;
  int owner;
  unsigned missing_devices = 0;  ///< Of a multicast object.
};

Allocation& allocation(CUmemGenericAllocationHandle handle) {
  return *reinterpret_cast<Allocation*>(handle);
}
void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUresult allocate(CUmemGenericAllocationHandle* handle, std::size_t bytes, int owner) {
  const int fd = memfd_create(fmt::format("gpu={}", owner).c_str(), MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, static_cast<off_t>(bytes)) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Allocation{fd, owner});
  return CUDA_SUCCESS;
}

void* reserve(void* at, std::size_t bytes) {
  return mmap(at, bytes, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0), -1, 0);
}

template <class Out, class Value>
CUresult give(Out* out, Value value) {
  *out = static_cast<Out>(value);
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }

CUresult cuGetErrorString(CUresult result, const char** text) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return give(text, "out of memory");
  return give(text,
              result == CUDA_ERROR_INVALID_DEVICE ? "invalid device ordinal" : "invalid argument");
}

CUresult cuDeviceGetCount(int* count) { return give(count, visible_gpus().size()); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) {
  return give(bytes, 80ULL << 30);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  *fmt::format_to_n(name, length - 1, "Fake GPU").out = 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  *uuid = {};
  return give(&uuid->bytes[15], visible_gpus().at(device));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, 132);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, 9);
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
      return give(value, fake::number_setting("MPS"));
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
      return give(value, fake::number_setting("MULTICAST"));
    default:
      return give(value, 0);
  }
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return give(can, fake::has_peer_access(visible_gpus().at(device), visible_gpus().at(peer)));
}

// A context is its ordinal plus one.

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (!fake::open_context(device)) return CUDA_ERROR_OUT_OF_MEMORY;
  return give(context, pointer(device + 1));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return give(context, pointer(context_stack().empty() ? 0 : context_stack().back() + 1));
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return context_stack().empty() ? CUDA_ERROR_INVALID_CONTEXT
                                 : give(device, context_stack().back());
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack().push_back(static_cast<int>(reinterpret_cast<std::uintptr_t>(context)) - 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* /*popped*/) {
  context_stack().pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  fake::Stream::synchronize_all(fake::current_gpu(__func__));
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* /*mode*/) { return CUDA_SUCCESS; }

CUresult cuStreamWaitValue32(CUstream handle, CUdeviceptr address, cuuint32_t value,
                             unsigned /*flags*/) {
  fake::Stream& stream = fake::Stream::of(handle, __func__);
  fake::require_access(stream.gpu, pointer(address), "the word that a stream waits for");
  stream.enqueue([word = static_cast<cuuint32_t*>(pointer(address)), value] {
    while (std::atomic_ref(*word) != value) usleep(100);
  });
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(std::size_t* bytes,
                                       const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return give(bytes, kGranularity);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  const int gpu = visible_gpus().at(properties->location.id);
  return gpu == fake::number_setting("FULL", fake::kNoGpu) ? CUDA_ERROR_OUT_OF_MEMORY
                                                           : allocate(handle, bytes, gpu);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  close(allocation(handle).fd);
  delete &allocation(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  return give(static_cast<int*>(fd), dup(allocation(handle).fd));
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shareable,
                                        CUmemAllocationHandleType /*type*/) {
  const auto fd = static_cast<int>(reinterpret_cast<std::uintptr_t>(shareable));
  const std::string name = std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", fd));
  const int owner = std::stoi(name.substr(name.find('=') + 1));
  if (fake::number_setting("NO_IMPORT") != 0 && std::ranges::count(visible_gpus(), owner) == 0)
    return CUDA_ERROR_INVALID_DEVICE;
  return give(handle, reinterpret_cast<std::uintptr_t>(new Allocation{dup(fd), owner}));
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  return give(address, reinterpret_cast<std::uintptr_t>(reserve(nullptr, bytes)));
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t bytes) {
  munmap(pointer(address), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t /*offset*/,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  if (fake::find_range(pointer(address)) || allocation(handle).missing_devices != 0 ||
      mmap(pointer(address), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
           allocation(handle).fd, 0) == MAP_FAILED)
    return CUDA_ERROR_INVALID_VALUE;
  fake::note_mapped(pointer(address), {bytes, allocation(handle).owner});
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t bytes) {
  fake::note_unmapped(pointer(address));
  reserve(pointer(address), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t /*bytes*/, const CUmemAccessDesc* users,
                        std::size_t count) {
  std::optional<fake::Range> range = fake::find_range(pointer(address));
  if (!range) return CUDA_ERROR_INVALID_VALUE;
  for (const CUmemAccessDesc& user : std::span(users, count)) {
    const int gpu = visible_gpus().at(user.location.id);
    if (!fake::has_peer_access(gpu, range->owner)) return CUDA_ERROR_INVALID_DEVICE;
    if (gpu != range->owner && fake::number_setting("NO_ROOM_TO_MAP") != 0)
      return CUDA_ERROR_OUT_OF_MEMORY;
    range->users |= 1U << gpu;
  }
  fake::note_mapped(pointer(address), *range);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* start, std::size_t bytes, unsigned flags) {
  const unsigned own = 1U << fake::current_gpu(__func__);
  fake::note_mapped(start,
                    {bytes, fake::kNoGpu, (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0 ? ~0U : own});
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* start) {
  fake::require_access(fake::current_gpu(__func__), start, "the memory to unregister");
  fake::note_unmapped(start);
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* host, unsigned /*flags*/) {
  return give(address, reinterpret_cast<std::uintptr_t>(host));
}

CUresult cuMulticastGetGranularity(std::size_t* bytes, const CUmulticastObjectProp* /*properties*/,
                                   CUmulticastGranularity_flags /*option*/) {
  return give(bytes, kGranularity);
}

CUresult cuMulticastCreate(CUmemGenericAllocationHandle* handle,
                           const CUmulticastObjectProp* properties) {
  const CUresult result = allocate(handle, properties->size, fake::kNoGpu);
  if (result == CUDA_SUCCESS) allocation(*handle).missing_devices = properties->numDevices;
  return result;
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle handle, CUdevice /*device*/) {
  --allocation(handle).missing_devices;
  return CUDA_SUCCESS;
}

CUresult cuMulticastBindAddr(CUmemGenericAllocationHandle handle, std::size_t /*offset*/,
                             CUdeviceptr address, std::size_t bytes, unsigned long long /*flags*/) {
  if (allocation(handle).missing_devices != 0)
    fake::report("violation", "binding would wait for more devices");
  const bool fits = fake::find_range(pointer(address)).value_or(fake::Range{}).bytes >= bytes;
  return fits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle /*handle*/, CUdevice /*device*/,
                           std::size_t /*offset*/, std::size_t /*bytes*/) {
  return CUDA_SUCCESS;
}
// NOLINTEND(performance-no-int-to-ptr,readability-inconsistent-declaration-parameter-name)
