#pragma once

#include <absl/cleanup/cleanup.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "daemon/executor/device_lock.h"
#include "daemon/executor/served_buffer.h"

namespace commd::daemon {

/// Runs the operations of daemon-launch buffers. One thread decides their order, which every GPU
/// follows, and an operation starts only when all its ranks have posted. So operations cannot
/// deadlock on the shared streams, and a late rank holds up no other buffer.
///
/// Thread-safe.
class Executor {
 public:
  /// It ends when this is dropped.
  using Pause = decltype(absl::Cleanup(std::function<void()>()));

  /// A kernel that lingers leaves when it has been idle for `linger`. With 0, none does.
  explicit Executor(Platform& platform, std::chrono::nanoseconds linger = {});
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  /// Runner::open() for each. It needs no pause, since nothing runs on a device before that.
  void open(std::span<const int> devices);
  /// Maps a buffer, ready for hand_over(). The result must not outlast the executor.
  std::shared_ptr<ServedBuffer> load(std::shared_ptr<const Storage> storage, std::string label,
                                     GpuShare share, const Shape& shape,
                                     const ServedBuffer* earlier = nullptr);
  /// Between two operations, asks `decide`; if it agrees, `to` goes on where `from` stops. Either
  /// may be null. Posts only wait meanwhile.
  bool hand_over(ServedBuffer* from, ServedBuffer* to, const std::function<bool()>& decide);
  /// Makes it look at its buffers. Any thread may call this at any time.
  void wake() const;
  /// Throws if the daemon must exit.
  void check_health();
  /// For driver calls that may wait for a device's kernels. It waits for NCCL's to end, which can
  /// take as long as a node may be silent, so the caller must hold no lock that others need.
  Pause pause_devices();
  /// An object whose making and freeing are such calls. Dropping it never waits for NCCL.
  template <class T, class... Args>
  std::shared_ptr<T> make(Args&&... args) {
    const Pause paused = pause_devices();
    return {new T(std::forward<Args>(args)...),
            [this](T* made) { retire([made] { delete made; }); }};
  }
  /// Whether some such object has been dropped, and is not yet freed.
  [[nodiscard]] bool is_freeing() const { return unfreed_ > 0; }
  DeviceLock& device_lock() { return device_lock_; }
  /// For what waits for a device and holds up its launches, which harms only ranks that share it.
  /// Those launch nothing while this is held. It never waits for a pause to end, since that may be
  /// waiting for a kernel which the caller is about to abort.
  Pause hold_back_shared_gpus();

 private:
  /// While this is held, no operation is half launched.
  Pause pause();
  /// Runs `free` under pause_devices(): now if that needs no wait, and else on another thread.
  void retire(std::function<void()> free);
  void free_retired(const std::stop_token& stop);
  void dispatch(const std::stop_token& stop);
  void stop_serving(ServedBuffer* buffer);

  Platform& platform_;
  std::chrono::nanoseconds linger_;
  std::unique_ptr<Runner> runner_;
  UniqueFd epoll_;
  UniqueFd wakeup_;
  std::mutex mutex_;
  std::mutex loading_;  // Keeps check_health() out of the runner, without making it wait.
  std::atomic<int> pausers_{0};
  std::atomic<bool> paused_{false};
  std::atomic<int> holders_{0};
  std::vector<ServedBuffer*> buffers_;
  DeviceLock device_lock_;
  std::atomic<int> unfreed_{0};
  std::mutex retiring_;  // Guards the next.
  std::deque<std::function<void()>> retired_;
  std::condition_variable_any has_retired_;
  std::jthread thread_;
  std::jthread freeing_{[this](const std::stop_token& stop) { free_retired(stop); }};
};

}  // namespace commd::daemon
