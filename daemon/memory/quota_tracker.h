#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "daemon/config/config.h"
#include "proto/platform/platform.h"

namespace commd::daemon {

/// The device of a rank that has no memory.
inline constexpr int kNoDevice = -1;

/// The bytes in use on each device and by each uid. The registry's mutex guards it and its charges.
class QuotaTracker {
 public:
  /// Counts for as long as it is held.
  using Charge = std::shared_ptr<void>;

  struct UserUse {
    uid_t uid;
    std::int64_t used_bytes;
    std::optional<std::int64_t> limit_bytes;
  };

  QuotaTracker(const Platform& platform, const Config& config);

  /// Throws kOutOfMemory if `rank_bytes` more on each of `devices` would pass a limit.
  void require_room(uid_t uid, std::span<const int> of_ranks, std::int64_t rank_bytes) const;
  /// `pinned` is for memory that a worker maps, and no buffer counts.
  Charge charge(uid_t uid, std::span<const int> devices, std::int64_t rank_bytes,
                bool pinned = false);

  [[nodiscard]] std::vector<v1::DeviceUse> uses() const;
  /// Of those who have any memory.
  [[nodiscard]] std::vector<UserUse> user_uses() const;

 private:
  [[nodiscard]] std::optional<std::int64_t> own_limit(uid_t uid) const;

  const Platform& platform_;
  const Config& config_;
  std::vector<v1::DeviceUse> uses_;
  std::map<uid_t, std::int64_t> user_bytes_;
};

}  // namespace commd::daemon
