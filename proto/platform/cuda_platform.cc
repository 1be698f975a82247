#include <absl/cleanup/cleanup.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "kernels/base/fail.h"
#include "kernels/core/cuda_launch.h"
#include "proto/platform/cuda_driver.h"

namespace commd::gpu {
namespace {

CUdeviceptr address(const std::byte* at) { return reinterpret_cast<CUdeviceptr>(at); }

int attribute(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  return driver().cuDeviceGetAttribute(&value, which, device) == CUDA_SUCCESS ? value : 0;
}

/// In the form that nvidia-smi prints.
std::string uuid_of(CUdevice device) {
  CUuuid uuid{};
  check(driver().cuDeviceGetUuid_v2(&uuid, device), "read a device's UUID");
  std::string text = "GPU";
  for (int index = 0; const char byte : uuid.bytes) {
    if (index == 0 || (index >= 4 && index <= 10 && index % 2 == 0)) text += '-';
    text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
    ++index;
  }
  return text;
}

v1::Device describe_device(CUdevice device, int count) {
  std::array<char, 256> name{};
  std::size_t memory_bytes = 0;
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "read a device's name");
  check(driver().cuDeviceTotalMem(&memory_bytes, device), "read a device's memory size");
  v1::Device info;
  info.set_uuid(uuid_of(device));
  info.set_name(name.data());
  info.set_memory_bytes(static_cast<std::int64_t>(memory_bytes));
  info.set_sm_count(attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
  info.set_compute_capability(10 * attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                              attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  info.set_mps(attribute(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED) != 0);
  for (CUdevice peer = 0; peer < count; ++peer) {
    int reachable = 0;
    if (peer != device) driver().cuDeviceCanAccessPeer(&reachable, device, peer);
    if (reachable != 0) info.add_peer_uuids(uuid_of(peer));
  }
  return info;
}

CUmemAllocationProp shareable_on(int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  return properties;
}

void map_handle(std::byte* at, CUmemGenericAllocationHandle handle, std::int64_t bytes,
                std::span<const int> users) {
  std::vector<CUmemAccessDesc> access;
  for (const int user : users) {
    access.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, user}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
  }
  check(driver().cuMemMap(address(at), bytes, 0, handle, 0), "map memory");
  const CUresult opened = driver().cuMemSetAccess(address(at), bytes, access.data(), access.size());
  if (opened != CUDA_SUCCESS) driver().cuMemUnmap(address(at), bytes);
  check(opened, "give a GPU access to memory");
}

class CudaPlatform final : public Platform {
 public:
  CudaPlatform() {
    int count = 0;
    check(driver().cuDeviceGetCount(&count), "count devices");
    if (count == 0) throw NoGpu("the NVIDIA driver shows no GPU");
    for (int device = 0; device < count; ++device) {
      devices_.push_back(describe_device(device, count));
      const CUmemAllocationProp properties = shareable_on(device);
      std::size_t bytes = 0;
      check(driver().cuMemGetAllocationGranularity(&bytes, &properties,
                                                   CU_MEM_ALLOC_GRANULARITY_MINIMUM),
            "use virtual memory management");
      granularity_ = std::max(granularity_, static_cast<std::int64_t>(bytes));
    }
  }

  [[nodiscard]] v1::Backend backend() const override { return v1::BACKEND_CUDA; }
  [[nodiscard]] const std::vector<v1::Device>& devices() const override { return devices_; }
  [[nodiscard]] std::int64_t granularity() const override { return granularity_; }
  void check_room(std::int64_t /*bytes*/) const override {}
  [[nodiscard]] std::optional<std::int64_t> promisable_bytes(
      std::int64_t /*enough_bytes*/) const override {
    return {};
  }
  /// The driver refuses to import anything else, or to map more than there is.
  void check_foreign(int /*fd*/, std::int64_t /*bytes*/) const override {}

  UniqueFd allocate(int device, std::int64_t bytes) override {
    const CUmemAllocationProp properties = shareable_on(device);
    CUmemGenericAllocationHandle handle = 0;
    check(driver().cuMemCreate(&handle, bytes, &properties, 0), "allocate memory");
    int fd = -1;
    const CUresult exported = driver().cuMemExportToShareableHandle(
        &fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    driver().cuMemRelease(handle);
    check(exported, "export memory");
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    return UniqueFd(fd);
  }

  std::byte* reserve(int device, std::int64_t bytes) override {
    const DeviceScope scope(device);
    CUdeviceptr base = 0;
    check(driver().cuMemAddressReserve(&base, bytes, granularity_, 0, 0), "reserve address space");
    return reinterpret_cast<std::byte*>(base);  // NOLINT(performance-no-int-to-ptr)
  }

  void release(int device, std::byte* base, std::int64_t bytes) noexcept override {
    quietly_on(device, [&] { driver().cuMemAddressFree(address(base), bytes); });
  }

  void map(std::byte* at, int fd, std::int64_t bytes, std::span<const int> users) override {
    const DeviceScope scope(users.front());
    const BesideCaptures beside;
    CUmemGenericAllocationHandle handle = 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes the descriptor as a pointer
    auto* shareable = reinterpret_cast<void*>(static_cast<std::uintptr_t>(fd));
    check(driver().cuMemImportFromShareableHandle(&handle, shareable,
                                                  CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
          "import memory");
    const absl::Cleanup release = [&] { driver().cuMemRelease(handle); };
    map_handle(at, handle, bytes, users);
  }

  void map_private(int device, std::byte* at, std::int64_t bytes, std::int64_t copies) override {
    const DeviceScope scope(device);
    const BesideCaptures beside;
    CUmemAllocationProp properties = shareable_on(device);
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;
    CUmemGenericAllocationHandle handle = 0;
    check(driver().cuMemCreate(&handle, bytes, &properties, 0), "allocate memory");
    const absl::Cleanup release = [&] { driver().cuMemRelease(handle); };
    std::int64_t mapped = 0;
    absl::Cleanup undo = [&] {
      while (mapped > 0) unmap(device, at + --mapped * bytes, bytes);
    };
    for (; mapped < copies; ++mapped) map_handle(at + mapped * bytes, handle, bytes, {&device, 1});
    std::move(undo).Cancel();
  }

  void unmap(int device, std::byte* at, std::int64_t bytes) noexcept override {
    quietly_on(device, [&] { driver().cuMemUnmap(address(at), bytes); });
  }

  void fill(int device, std::byte* at, std::uint8_t value, std::int64_t bytes) override {
    on_own_stream(device, "fill memory",
                  [&](Stream on) { return cudaMemsetAsync(at, value, bytes, on); });
  }

  void copy(int device, void* to, const void* from, std::int64_t bytes) override {
    on_own_stream(device, "copy memory", [&](Stream on) {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, on);
    });
  }

  std::shared_ptr<void> expose(int device, void* host, std::int64_t bytes) override {
    const DeviceScope scope(device);
    check(driver().cuMemHostRegister(host, bytes, CU_MEMHOSTREGISTER_DEVICEMAP),
          "pin the status page");
    std::shared_ptr<void> registration(host, [device](void* pinned) {
      quietly_on(device, [&] { driver().cuMemHostUnregister(pinned); });
    });
    CUdeviceptr on_device = 0;
    check(driver().cuMemHostGetDevicePointer(&on_device, host, 0), "map the status page");
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {std::move(registration), reinterpret_cast<void*>(on_device)};
  }

 private:
  template <class Enqueue>
  void on_own_stream(int device, const char* action, Enqueue enqueue) {
    const DeviceScope scope(device);
    const BesideCaptures beside;
    Stream stream = own_stream(device);
    check_runtime(enqueue(stream), action);
    check_runtime(cudaStreamSynchronize(stream), action);
  }

  /// Kept, because new streams take the hardware queues in turn, and so would find a blocked one.
  Stream own_stream(int device) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<CUstream_st>& stream = streams_[device];
    if (!stream) stream = make_side_stream();
    return stream.get();
  }

  std::mutex mutex_;
  std::map<int, std::shared_ptr<CUstream_st>> streams_;
  std::vector<v1::Device> devices_;
  std::int64_t granularity_ = 0;
};

}  // namespace

Platform& cuda_platform() {
  static auto* const platform = new CudaPlatform;
  return *platform;
}

}  // namespace commd::gpu
