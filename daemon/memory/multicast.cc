#include "daemon/memory/multicast.h"

#include <algorithm>
#include <functional>
#include <set>

#include "kernels/base/fail.h"

#ifdef COMMD_CUDA
#include <cuda_runtime_api.h>

#include "kernels/core/cuda_launch.h"
#include "proto/platform/cuda_driver.h"
#endif

namespace commd::daemon {
namespace {

#ifdef COMMD_CUDA

/// Undoes its steps in reverse, however far they came.
class Teardown {
 public:
  explicit Teardown(int device) : device_(device) {}
  Teardown(const Teardown&) = delete;
  Teardown& operator=(const Teardown&) = delete;
  ~Teardown() {
    std::for_each(steps_.rbegin(), steps_.rend(),
                  [&](auto& step) { gpu::quietly_on(device_, step); });
  }

  void add(std::function<void()> step) { steps_.push_back(std::move(step)); }

 private:
  int device_;
  std::vector<std::function<void()>> steps_;
};

void require_support(const Platform& platform, const std::vector<int>& devices) {
  for (const int device : devices) {
    int supported = 0;
    gpu::driver().cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, device);
    if (supported == 0 || gpu::driver().cuMulticastCreate == nullptr)
      fail(ErrorCode::kUnavailable, "{} does not support it", platform.devices().at(device).uuid());
  }
  if (devices.size() < 2 || std::set(devices.begin(), devices.end()).size() < devices.size())
    fail(ErrorCode::kUnavailable, "it needs two or more ranks, each with a GPU of its own");
}

void bind_slots(Teardown& teardown, const std::vector<int>& devices, const Group& group,
                int parity) {
  const gpu::Driver& api = gpu::driver();
  const auto bytes = static_cast<std::size_t>(group.slot_bytes);
  const CUmulticastObjectProp properties{static_cast<unsigned>(devices.size()), bytes,
                                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0};
  std::size_t unit = 0;
  gpu::check(api.cuMulticastGetGranularity(&unit, &properties, CU_MULTICAST_GRANULARITY_MINIMUM),
             "find the unit of multicast memory");
  if (unit == 0 || bytes % unit != 0)
    fail(ErrorCode::kUnavailable, "a slot is not a multiple of its unit, {} bytes", unit);

  CUmemGenericAllocationHandle object = 0;
  gpu::check(api.cuMulticastCreate(&object, &properties), "create a multicast object");
  teardown.add([&api, object] { api.cuMemRelease(object); });
  // Binding waits until every device has been added.
  for (const int device : devices)
    gpu::check(api.cuMulticastAddDevice(object, device), "add a GPU to a multicast object");
  std::vector<CUmemAccessDesc> access;
  for (int rank = 0; const int device : devices) {
    const gpu::DeviceScope scope(device);
    const auto slot = reinterpret_cast<CUdeviceptr>(&group.slot(rank++, parity));
    gpu::check(api.cuMulticastBindAddr(object, 0, slot, bytes, 0), "bind a slot for multicast");
    teardown.add(
        [&api, object, device, bytes] { api.cuMulticastUnbind(object, device, 0, bytes); });
    access.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
  }
  const auto at = reinterpret_cast<CUdeviceptr>(group.multicast + Group::slot_offset(0, parity));
  gpu::check(api.cuMemMap(at, bytes, 0, object, 0), "map a multicast object");
  teardown.add([&api, at, bytes] { api.cuMemUnmap(at, bytes); });
  gpu::check(api.cuMemSetAccess(at, bytes, access.data(), access.size()),
             "open a multicast object");
}

void compare_stores(Platform& platform, const std::vector<int>& devices, Group group, int parity) {
  std::vector<std::byte> seen(2 * gpu::kProbeBytes * group.world_size);
  const auto payload = [&](int rank) { return group.slot(rank, parity).payload(); };
  for (int rank = 0; rank < group.world_size; ++rank)
    platform.fill(devices[rank], payload(rank), 0, std::ssize(seen));
  for (group.rank = 0; group.rank < group.world_size; ++group.rank) {
    const gpu::DeviceScope scope(devices[group.rank]);
    const auto stream = gpu::make_stream();
    gpu::launch_multicast_probe(group, parity, stream.get());
    gpu::check_runtime(cudaStreamSynchronize(stream.get()), "try multicast");
  }
  for (int rank = 0; rank < group.world_size; ++rank) {
    platform.copy(devices[rank], seen.data(), payload(rank), std::ssize(seen));
    for (int sender = 0; sender < group.world_size; ++sender) {
      const std::byte* cast = &seen[2 * gpu::kProbeBytes * sender];
      if (!std::equal(cast, cast + gpu::kProbeBytes, cast + gpu::kProbeBytes)) {
        fail(ErrorCode::kUnavailable,
             "from rank {} to rank {} it gave other bits than plain stores", sender, rank);
      }
    }
  }
}

std::shared_ptr<std::byte> make_addresses(Platform& platform, const std::vector<int>& devices,
                                          Group group) {
  require_support(platform, devices);
  const int first = devices.front();
  const gpu::DeviceScope scope(first);
  const auto teardown = std::make_shared<Teardown>(first);
  std::byte* base = group.multicast = platform.reserve(first, Group::slot_offset(1, 0));
  teardown->add(
      [&platform, first, base] { platform.release(first, base, Group::slot_offset(1, 0)); });
  for (const int parity : {0, 1}) {
    bind_slots(*teardown, devices, group, parity);
    compare_stores(platform, devices, group, parity);
  }
  return {teardown, base};
}

#endif

}  // namespace

Multicast Multicast::make([[maybe_unused]] Platform& platform,
                          [[maybe_unused]] const std::vector<int>& devices,
                          [[maybe_unused]] Group group) {
#ifdef COMMD_CUDA
  try {
    if (platform.backend() == v1::BACKEND_CUDA) return {make_addresses(platform, devices, group)};
  } catch (const Error& error) {
    return {nullptr, error.what()};
  }
#endif
  return {nullptr, "the host backend has none"};
}

}  // namespace commd::daemon
