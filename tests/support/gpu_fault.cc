// Preloaded into a process, this fails a kernel in its context on GPU 0 as soon as the file that
// GPU_FAULT_TRIGGER names exists.
#include <cuda.h>
#include <dlfcn.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <thread>

namespace {

constexpr const char* kFailingKernel = R"(
.version 7.0
.target sm_80
.address_size 64
.entry fail() { trap; }
)";

#define CALL_DRIVER(name, ...)                                                              \
  if (reinterpret_cast<decltype(&name)>(dlsym(driver, #name))(__VA_ARGS__) != CUDA_SUCCESS) \
  std::abort()

void fail_a_kernel_when_told(const std::filesystem::path& trigger) {
  while (!exists(trigger)) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  CUcontext context = nullptr;
  CUmodule code = nullptr;
  CUfunction kernel = nullptr;
  CALL_DRIVER(cuDevicePrimaryCtxRetain, &context, 0);
  CALL_DRIVER(cuCtxSetCurrent, context);
  CALL_DRIVER(cuModuleLoadData, &code, kFailingKernel);
  CALL_DRIVER(cuModuleGetFunction, &kernel, code, "fail");
  CALL_DRIVER(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr);
}

[[gnu::constructor]] void start() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is no other thread yet
  std::thread(fail_a_kernel_when_told, std::getenv("GPU_FAULT_TRIGGER")).detach();
}

}  // namespace
