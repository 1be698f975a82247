#include "tests/fake_gpus/streams.h"

#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <thread>
#include <utility>

#include "tests/fake_gpus/node.h"

namespace fake {
namespace {

struct Streams {
  std::mutex mutex;
  std::deque<Stream> all;  // The GPUs' default streams come first.

  Streams() {
    for (int gpu = 0; gpu < kGpus; ++gpu) all.emplace_back(gpu);
  }
};

Streams& streams() {
  static Streams& only = *new Streams;
  return only;
}

}  // namespace

Stream& Stream::make(int gpu) {
  const std::lock_guard lock(streams().mutex);
  return streams().all.emplace_back(gpu);
}

Stream& Stream::of(void* handle, const char* caller) {
  const int gpu = current_gpu(caller);
  if (handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread) {
    const std::lock_guard lock(streams().mutex);
    return streams().all.at(gpu);
  }
  Stream& stream = *static_cast<Stream*>(handle);
  if (stream.gpu != gpu)
    report("violation",
           fmt::format("{} got a stream of GPU {} under GPU {}", caller, stream.gpu, gpu));
  return stream;
}

void Stream::synchronize_all(int gpu) {
  for (std::size_t index = 0;; ++index) {
    std::unique_lock lock(streams().mutex);
    if (index == streams().all.size()) return;
    Stream& stream = streams().all[index];
    lock.unlock();
    if (stream.gpu == gpu) stream.synchronize();
  }
}

void Stream::enqueue(Work work) {
  if (captured) return captured->push_back(std::move(work));
  const std::lock_guard lock(mutex_);
  queue_.push_back(std::move(work));
  if (!std::exchange(has_thread_, true)) std::thread([this] { run(); }).detach();
  changed_.notify_all();
}

bool Stream::is_idle() {
  const std::lock_guard lock(mutex_);
  return queue_.empty();
}

void Stream::synchronize() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this, last = finished_ + queue_.size()] { return finished_ >= last; });
}

void Stream::run() {
  for (std::unique_lock lock(mutex_);; changed_.notify_all()) {
    changed_.wait(lock, [&] { return !queue_.empty(); });
    const Work work = queue_.front();
    lock.unlock();
    work();
    lock.lock();
    queue_.pop_front();
    ++finished_;
  }
}

}  // namespace fake
