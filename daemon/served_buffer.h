#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "daemon/runner.h"
#include "daemon/storage.h"

namespace commd::daemon {

/// A buffer whose operations the daemon launches: its mappings here, and its mailboxes.
class ServedBuffer {
 public:
  ServedBuffer(Platform& platform, Runner& runner, std::shared_ptr<const Storage> storage,
               std::string label, DType dtype, GpuShare share);
  /// Needs is_launching() to be false. Waits for running kernels, since unmapping does not.
  ~ServedBuffer();
  ServedBuffer(const ServedBuffer&) = delete;
  ServedBuffer& operator=(const ServedBuffer&) = delete;

  /// Submits the next operation if every rank has posted it and the posts agree. True if it did.
  bool poll();

  [[nodiscard]] bool is_launching() const { return unlaunched_ > 0; }
  [[nodiscard]] int doorbell() const { return storage_->doorbell().get(); }

 private:
  struct Rank {
    std::unique_ptr<Mapping> control;
    std::unique_ptr<Mapping> arena;
    Post post{};
    Task task;
  };

  bool read_posts();
  bool accept_post(int index);

  Runner& runner_;
  std::shared_ptr<const Storage> storage_;
  std::string label_;
  DType dtype_;
  std::map<int, PageView> pages_;
  std::unique_ptr<Mapping> slots_;
  std::vector<Rank> ranks_;
  std::uint64_t operation_ = 1;
  std::size_t posted_ = 0;
  std::atomic<int> unlaunched_{0};
};

}  // namespace commd::daemon
