#include "daemon/server/backend_choice.h"

#include <spdlog/spdlog.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "kernels/base/fail.h"

namespace commd::daemon {
namespace {

/// Whether the user or the container runtime has said that this process gets no GPU.
bool hides_gpus() {
  const auto is_any_of = [](const char* variable, std::initializer_list<std::string_view> words) {
    const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): at start
    return value != nullptr && std::ranges::count(words, value) > 0;
  };
  return is_any_of("CUDA_VISIBLE_DEVICES", {"", "-1"}) ||
         is_any_of("NVIDIA_VISIBLE_DEVICES", {"", "none", "void"});
}

/// The path that shows an NVIDIA GPU without the driver's help, if any does.
std::optional<std::string> find_gpu_hardware() {
  std::error_code error;
  if (std::filesystem::exists("/dev/nvidiactl", error)) return "/dev/nvidiactl";
  for (const auto& device : std::filesystem::directory_iterator("/sys/bus/pci/devices", error)) {
    std::string vendor;
    std::string kind;
    std::ifstream(device.path() / "vendor") >> vendor;
    std::ifstream(device.path() / "class") >> kind;
    if (vendor == "0x10de" && kind.starts_with("0x03")) return device.path();
  }
  return std::nullopt;
}

}  // namespace

Platform& choose_platform(const std::string& backend) {
  constexpr const char* kAdvice = "start commd once the driver works, or give it --backend host";
#ifdef COMMD_CUDA
  constexpr bool kHasCuda = true;
#else
  constexpr bool kHasCuda = false;
#endif
  if (backend != "auto")
    return backend == "host" ? host_platform() : platform_for(v1::BACKEND_CUDA);
  try {
    return platform_for(v1::BACKEND_CUDA);
  } catch (const NoGpu& error) {
    if (const auto gpu = kHasCuda && !hides_gpus() ? find_gpu_hardware() : std::nullopt)
      fail(error.code(), "{} shows a GPU, but {}; {}", *gpu, error.what(), kAdvice);
    spdlog::info("using the host backend: {}", error.what());
    return host_platform();
  } catch (const Error& error) {
    fail(error.code(), "{}; {}", error.what(), kAdvice);
  }
}

}  // namespace commd::daemon
