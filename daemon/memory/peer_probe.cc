#include "daemon/memory/peer_probe.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <future>
#include <iostream>
#include <random>

#include "kernels/core/cuda_launch.h"
#include "proto/platform/cuda_driver.h"
#include "proto/platform/mapping.h"

namespace commd::daemon {
namespace {

struct ProbedGpu {
  explicit ProbedGpu(int ordinal) : device(ordinal) {
    const gpu::DeviceScope scope(device);
    gpu::load_probe_kernels();
    stream = gpu::make_stream();
  }

  Platform& platform = gpu::cuda_platform();
  int device;
  UniqueFd memory = platform.allocate(device, platform.granularity());
  Mapping own{platform, device, platform.granularity(), memory};
  std::shared_ptr<CUstream_st> stream;
};

/// The owner writes a pattern, a kernel of the user copies it within the owner's memory, and the
/// owner reads the copy. So the user never vouches for its own stores.
std::string try_pair(const ProbedGpu& user, const ProbedGpu& owner) try {
  Platform& platform = user.platform;
  std::vector<std::uint32_t> sent(gpu::kProbeBytes / sizeof(std::uint32_t));
  std::ranges::generate(sent, std::mt19937(std::random_device()()));
  platform.copy(owner.device, owner.own.base(), sent.data(), gpu::kProbeBytes);

  const Mapping view(platform, user.device, platform.granularity(), owner.memory);
  const gpu::DeviceScope scope(user.device);
  gpu::launch_peer_probe(view.base() + gpu::kProbeBytes, view.base(), user.stream.get());
  gpu::check_runtime(cudaStreamSynchronize(user.stream.get()), "try peer access");

  std::vector<std::uint32_t> seen(sent.size());
  platform.copy(owner.device, seen.data(), owner.own.base() + gpu::kProbeBytes, gpu::kProbeBytes);
  if (seen == sent) return kProbePassed;
  return "a test pattern did not arrive; the likely cause is PCIe ACS, or an IOMMU that is not in "
         "passthrough mode";
} catch (const Error& error) {
  if (error.code() == ErrorCode::kOutOfMemory) throw;
  return error.what();
}

}  // namespace

int peer_probe_main(std::span<char*> ordinals) try {
  std::vector<std::shared_future<std::unique_ptr<ProbedGpu>>> gpus;
  for (const char* ordinal : ordinals)
    gpus.push_back(std::async([=] { return std::make_unique<ProbedGpu>(std::stoi(ordinal)); }));
  for (const auto& opened : gpus) opened.get();
  std::cout << kProbeBegun << '\n' << std::flush;
  for (const auto& user : gpus) {
    for (const auto& owner : gpus) {
      if (&user == &owner) continue;
      const std::string result = try_pair(*user.get(), *owner.get());
      std::cout << user.get()->device << ' ' << owner.get()->device << ' ' << result << '\n'
                << std::flush;
    }
  }
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return EXIT_FAILURE;
}

}  // namespace commd::daemon
