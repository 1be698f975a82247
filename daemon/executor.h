#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "daemon/served_buffer.h"

namespace commd::daemon {

/// Runs the operations of daemon-launch buffers. One thread decides their order, which every GPU
/// follows, and an operation starts only when all its ranks have posted. So operations cannot
/// deadlock on the shared streams, and a late rank holds up no other buffer.
class Executor {
 public:
  explicit Executor(Platform& platform);
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  /// Serves the buffer for as long as the result is held, which must not outlast the executor.
  std::shared_ptr<void> serve(std::shared_ptr<const Storage> storage, std::string label,
                              DType dtype, GpuShare share);

 private:
  std::unique_lock<std::mutex> pause();
  void dispatch(const std::stop_token& stop);
  void wake() const;

  Platform& platform_;
  std::unique_ptr<Runner> runner_;
  UniqueFd epoll_;
  UniqueFd wakeup_;
  std::mutex mutex_;
  std::atomic<int> pausers_{0};
  std::list<ServedBuffer> buffers_;
  std::jthread thread_;
};

}  // namespace commd::daemon
