// What a relayed buffer needs of either backend.
#pragma once

#include <memory>

#include "daemon/relay/site.h"
#include "kernels/all_reduce/op.h"
#include "kernels/relay/jobs.h"
#include "proto/platform/mapping.h"

struct CUevent_st;

namespace commd::daemon {

/// A stream. On the host, work is done when its call returns.
class Queue {
 public:
  Queue(const Platform& platform, int device);

  /// Makes its device the calling thread's.
  void select() const;
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] void* stream() const { return stream_.get(); }
  [[nodiscard]] bool is_idle() const;

  void run(const relay::Job& job) const;
  void run(const AllReduceOp& op, const Group& group, const GpuShare& share,
           const Completion& completion) const;
  void copy(std::byte* to, const std::byte* from, std::int64_t bytes) const;
  /// Its later work waits for what `other` has now.
  void follow(const Queue& other) const;

 private:
  int device_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<CUevent_st> event_;
};

/// Makes a device that is open the calling thread's. This asks nothing of the GPU, and so never
/// waits.
void select_device(const Platform& platform, int device) noexcept;

/// Host memory that the node's first device can reach.
class Pinned {
 public:
  Pinned(Platform& platform, int device, std::int64_t bytes);

  [[nodiscard]] std::byte* host() const { return mapping_.base(); }
  [[nodiscard]] std::byte* device() const { return static_cast<std::byte*>(exposed_.get()); }

 private:
  Mapping mapping_;
  std::shared_ptr<void> exposed_;
};

}  // namespace commd::daemon
