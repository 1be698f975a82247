#include "tests/support/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#ifdef COMMD_CUDA
#include <cuda_runtime_api.h>
#endif

namespace commd::testing {
namespace {

constexpr std::size_t kGuardBytes = 256;

#ifdef COMMD_CUDA
void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

/// Freeing waits for the whole GPU, where another thread's rank may be waiting for this one.
std::shared_ptr<std::byte> allocate_cuda(std::int64_t bytes, bool host_visible) {
  void* data = nullptr;
  if (host_visible) {
    check(cudaMallocHost(&data, bytes));
    std::memset(data, 0, bytes);
    return {static_cast<std::byte*>(data), cudaFreeHost};
  }
  check(cudaMallocAsync(&data, bytes, cudaStreamPerThread));
  fill(Place::kCuda, data, 0, bytes);
  return {static_cast<std::byte*>(data),
          [](void* old) { cudaFreeAsync(old, cudaStreamPerThread); }};
}
#endif

}  // namespace

std::ostream& operator<<(std::ostream& out, Place place) {
  return out << std::array{"host", "cuda", "simt"}.at(static_cast<int>(place));
}

bool is_available(Place place) {
  int gpus = 0;
#ifdef COMMD_CUDA
  // Ranks here are streams of one process, and each needs a hardware queue of its own.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);  // NOLINT(concurrency-mt-unsafe)
  if (place == Place::kCuda && cudaGetDeviceCount(&gpus) != cudaSuccess) gpus = 0;
  if (place == Place::kSimt) return true;
#endif
  return place == Place::kHost || gpus > 0;
}

std::shared_ptr<std::byte> allocate([[maybe_unused]] Place place, std::int64_t bytes,
                                    [[maybe_unused]] bool host_visible) {
#ifdef COMMD_CUDA
  if (place == Place::kCuda) return allocate_cuda(bytes, host_visible);
#endif
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<std::byte*>(data), [bytes](void* old) { munmap(old, bytes); }};
}

void copy(Place place, void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  if (place != Place::kCuda) std::memcpy(to, from, bytes);
#ifdef COMMD_CUDA
  if (place != Place::kCuda) return;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread));
  synchronize(place, cudaStreamPerThread);
#endif
}

void fill(Place place, void* to, std::uint8_t value, std::size_t bytes) {
  if (place != Place::kCuda) std::memset(to, value, bytes);
#ifdef COMMD_CUDA
  if (place != Place::kCuda) return;
  check(cudaMemsetAsync(to, value, bytes, cudaStreamPerThread));
  synchronize(place, cudaStreamPerThread);
#endif
}

std::shared_ptr<void> make_stream([[maybe_unused]] Place place) {
#ifdef COMMD_CUDA
  if (place == Place::kCuda) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    // A stream's first launch sets it up, which may wait for the kernels of other streams.
    const auto scratch = allocate(place, 1);
    check(cudaMemsetAsync(scratch.get(), 0, 1, stream));
    synchronize(place, stream);
    return {stream, cudaStreamDestroy};
  }
#endif
  return nullptr;
}

void synchronize([[maybe_unused]] Place place, [[maybe_unused]] void* stream) {
#ifdef COMMD_CUDA
  if (place == Place::kCuda) check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
#endif
}

Array::Array(Place place, DType dtype, const Numbers& numbers, int misalignment)
    : place_(place), dtype_(dtype), bytes_(numbers.size() * element_bytes(dtype)) {
  memory_ = allocate(place, static_cast<std::int64_t>(bytes_ + 3 * kGuardBytes));
  data_ = memory_.get() + kGuardBytes + misalignment * element_bytes(dtype);
  copy(place, data_, encode(dtype, numbers).data(), bytes_);
}

Numbers Array::read() const {
  Bytes all(bytes_ + 2 * kGuardBytes);
  copy(place_, all.data(), data_ - kGuardBytes, all.size());
  const auto begin = all.begin() + kGuardBytes;
  const auto end = all.end() - kGuardBytes;
  EXPECT_EQ(std::count(all.begin(), begin, std::byte{}) + std::count(end, all.end(), std::byte{}),
            2 * kGuardBytes)
      << "bytes beside the array were written";
  return decode(dtype_, {begin, end});
}

}  // namespace commd::testing
