// What a relayed buffer needs of either backend.
#pragma once

#include <functional>
#include <memory>

#include "daemon/relay/site.h"
#include "kernels/all_reduce/op.h"
#include "kernels/relay/jobs.h"
#include "proto/platform/mapping.h"

namespace commd::daemon {

/// A stream. On the host, work is done when its call returns.
class Queue {
 public:
  /// An `urgent` one is for small kernels that must not line up behind others.
  Queue(const Platform& platform, int device, bool urgent);

  /// Makes its device the calling thread's.
  void select() const;
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] void* stream() const { return stream_.get(); }
  [[nodiscard]] bool is_idle() const;

  void run(const relay::Job& job) const;
  void run(const AllReduceOp& op, const Group& group, const GpuShare& share) const;
  void copy(std::byte* to, const std::byte* from, std::int64_t bytes) const;

  /// What `enqueue` puts on the stream, as a graph. On the host it is null, and nothing is called.
  [[nodiscard]] std::shared_ptr<void> record(const std::function<void()>& enqueue) const;
  void replay(const std::shared_ptr<void>& graph) const;

 private:
  int device_;
  std::shared_ptr<CUstream_st> stream_;
};

/// Makes a device that is open the calling thread's. This asks nothing of the GPU, and so never
/// waits.
void select_device(const Platform& platform, int device) noexcept;

/// Host memory that the node's first device can reach.
class Pinned {
 public:
  Pinned(const Site& site, std::int64_t bytes);
  ~Pinned();
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;

  [[nodiscard]] std::byte* host() const { return mapping_.base(); }
  [[nodiscard]] std::byte* device() const { return static_cast<std::byte*>(exposed_.get()); }

 private:
  Executor& executor_;
  Mapping mapping_;
  std::shared_ptr<void> exposed_;
};

}  // namespace commd::daemon
