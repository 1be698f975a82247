#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "commd/error.h"
#include "daemon/executor/persistent/persistent_kernel.h"
#include "daemon/executor/runner.h"
#include "daemon/memory/multicast.h"
#include "daemon/memory/operand_memory.h"
#include "proto/convert.h"

namespace commd::daemon {

/// A buffer whose operations the daemon launches: its mappings here, and its mailboxes.
class ServedBuffer {
 public:
  /// Touches none of the memory, which another may still be serving. `earlier` is that other,
  /// if this has the same slots. A kernel that lingers leaves when it has been idle for `linger`.
  ServedBuffer(Platform& platform, Runner& runner, std::shared_ptr<const Storage> storage,
               std::string label, GpuShare share, const Shape& shape, const ServedBuffer* earlier,
               std::chrono::nanoseconds linger);
  ServedBuffer(const ServedBuffer&) = delete;
  ServedBuffer& operator=(const ServedBuffer&) = delete;

  /// Readies the slots for the operation after the last that any daemon started. Fails the buffer
  /// if that one did not finish, since its inputs may be overwritten.
  void start();
  void give_up(const Error& error) const;
  /// Needs is_launching() to be false. Waits for running kernels, since unmapping does not.
  void drain();

  /// Submits the next operation if every rank has posted it and the posts agree. True if it did.
  bool poll();

  [[nodiscard]] bool is_launching() const { return unlaunched_ > 0; }
  [[nodiscard]] const PersistentKernel& persistent_kernel() const { return persistent_; }
  [[nodiscard]] const Multicast& multicast() const { return multicast_; }
  [[nodiscard]] bool shares_a_gpu() const {
    return platform_.backend() == v1::BACKEND_CUDA && pages_.size() < ranks_.size();
  }
  [[nodiscard]] int doorbell() const { return storage_->page()->doorbell.get(); }

 private:
  struct Rank {
    OperandMemory memory;
    Post post{};
    Task task{};
  };

  /// For the daemon's kernels. A worker could make them wait for ever with its own.
  struct OwnPage {
    StatusPage status;
    alignas(64) PersistentWords linger;
  };

  /// The pages as one device addresses them.
  struct Pages {
    Pages(Platform& platform, int device, const UniqueFd& shared_fd, const UniqueFd& own_fd)
        : shared(platform, device, shared_fd), own(platform, device, own_fd) {}

    PageView shared;
    ExposedPage<OwnPage> own;
  };

  void add_rank(int index, GpuShare share, std::vector<int> users);
  [[nodiscard]] bool has_finished(const Rank& rank, std::uint32_t operation) const;
  void follow_mask();
  bool share_failure();
  bool read_posts();
  bool accept_post(Rank& rank);
  void decode_post(Rank& rank) const;
  void offer_to_linger();
  bool end_lingering(bool gone);

  Platform& platform_;
  Runner& runner_;
  std::shared_ptr<const Storage> storage_;
  SharedPage& page_;
  std::string label_;
  bool moe_;
  bool elastic_;
  std::chrono::nanoseconds linger_;
  UniqueFd own_page_fd_;
  std::map<int, Pages> pages_;
  std::unique_ptr<Mapping> slots_;
  Multicast multicast_;
  std::vector<Rank> ranks_;  // The members, of which there is always one.
  std::vector<Rank> masked_;
  PersistentKernel persistent_;
  std::uint64_t earlier_operations_ = 0;  // The daemon's kernels count from after these.
  std::uint64_t operation_ = 1;
  std::size_t posted_ = 0;
  bool failed_ = false;
  std::atomic<int> unlaunched_{0};
};

}  // namespace commd::daemon
