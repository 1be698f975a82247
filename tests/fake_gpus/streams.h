#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace fake {

using Work = std::function<void()>;

/// A thread that runs work in order. None is ever destroyed.
class Stream {
 public:
  static Stream& make(int gpu);
  /// Takes a CUDA handle, which may stand for the current GPU's default stream. It is a violation
  /// if the stream is another GPU's.
  static Stream& of(void* handle, const char* caller);
  static void synchronize_all(int gpu);

  explicit Stream(int gpu) : gpu(gpu) {}

  void enqueue(Work work);
  [[nodiscard]] bool is_idle();
  /// Waits for the work that has been enqueued so far.
  void synchronize();

  const int gpu;
  /// While this is set, work goes here and does not run. Only the stream's user touches it.
  std::optional<std::vector<Work>> captured;

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Work> queue_;  // The first may be running.
  std::uint64_t finished_ = 0;
  bool has_thread_ = false;
};

/// What a kernel does, for those that the host waits for. It checks the arguments' addresses at
/// once.
Work act_out(const std::string& kernel, void** arguments, int gpu);

}  // namespace fake
