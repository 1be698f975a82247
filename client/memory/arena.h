#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "client/process/fork_safety.h"
#include "proto/ipc/segments.h"

namespace commd::client {

/// A rank's memory that the daemon can also reach. Blocks keep it mapped, even past close().
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  Arena(Platform& platform, int device, std::int64_t reserved_bytes)
      : platform_(platform), device_(device), mapping_(platform, {device}, reserved_bytes) {}

  /// First fit within `arena_bytes`, aligned for any kernel. It shows no other buffer's bytes.
  /// Thread-safe.
  std::shared_ptr<std::byte> allocate(std::int64_t bytes, std::int64_t arena_bytes);

  /// How far blocks have reached. One that was dropped still counts, since a stream may be using
  /// it.
  [[nodiscard]] std::int64_t pinned_bytes();
  /// For when the process's GPU work has finished: only blocks that are held count from now on.
  void unpin_dropped();

  [[nodiscard]] Mapping& mapping() { return mapping_; }

 private:
  Platform& platform_;
  int device_;
  Mapping mapping_;
  std::mutex mutex_;
  std::map<std::int64_t, std::int64_t> taken_;  // From each block's start to its end.
  std::int64_t pinned_bytes_ = 0;
  // A child inherits the tensors but not the memory.
  ChildAction cover_in_child_{[this] { mapping_.cover_in_child(pinned_bytes_); }};
};

}  // namespace commd::client
