#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "proto/ipc/segments.h"

namespace commd::client {

/// A rank's memory that the daemon can also reach. Blocks keep it mapped, even past close().
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  Arena(Platform& platform, int device, const UniqueFd& fd, const v1::MemoryUse& sizes);

  /// First fit, aligned for any kernel. Thread-safe.
  std::shared_ptr<std::byte> allocate(std::int64_t bytes);

  [[nodiscard]] std::byte* base() const { return mapping_.base(); }
  [[nodiscard]] Staging staging() const { return {base(), staging_bytes_}; }
  [[nodiscard]] bool holds(const std::byte* data, std::int64_t bytes) const;

 private:
  Mapping mapping_;
  std::int64_t staging_bytes_;
  std::mutex mutex_;
  std::map<std::int64_t, std::int64_t> taken_;  // From each block's start to its end.
};

}  // namespace commd::client
