#pragma once

#include <memory>

#include "daemon/executor/task_queue.h"

namespace commd::daemon {

/// A backend's streams, which all buffers share. Tasks for one stream of one device run in order.
/// Its caller makes one call at a time, but check_health() may run beside submit(), and open()
/// beside anything.
class Runner {
 public:
  virtual ~Runner() = default;

  /// Opens a context on the device and loads every kernel of the daemon, unless that has been done.
  /// It takes half a minute if the driver must compile them.
  virtual void open(int /*device*/) {}
  /// Does all else that is slow ahead of the first task for `stream_slot`.
  virtual void prepare(StreamSlot stream_slot) = 0;
  virtual void submit(const Task& task) = 0;
  /// Waits until the tasks that have been launched on `device` are finished.
  virtual void drain(int device) noexcept = 0;

  /// Throws if a device has failed in a way that only a new process can recover from.
  virtual void check_health() = 0;

  [[nodiscard]] virtual Polling polling() const = 0;
  /// A GPU posts with a plain write, which wakes nobody.
  [[nodiscard]] virtual bool posts_ring_doorbell() const = 0;
};

std::unique_ptr<Runner> make_host_runner();
std::unique_ptr<Runner> make_cuda_runner();

}  // namespace commd::daemon
