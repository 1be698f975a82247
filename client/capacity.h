#pragma once

#include <cstdint>

#include "commd/types.h"
#include "commd/v1/attach.pb.h"

namespace commd::client {

/// What a call is planned for. Every rank must use the same for the same call, unless it fits.
struct Capacity {
  std::int64_t max_tokens = 0;
  std::int64_t hidden = 0;
  DType dtype = DType::kBFloat16;
  std::int64_t slot_bytes = 0;
  std::int64_t staging_bytes = 0;
  std::int64_t arena_bytes = 0;
  bool suspended = false;

  static Capacity of(const v1::Membership& membership);

  /// Whether going here from `other` would only grow the buffer.
  [[nodiscard]] bool covers(const Capacity& other) const {
    return max_tokens >= other.max_tokens && hidden >= other.hidden && dtype == other.dtype &&
           arena_bytes >= other.arena_bytes;
  }
};

}  // namespace commd::client
