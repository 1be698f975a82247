#pragma once

#include <cstdint>

#include "commd/v1/attach.pb.h"
#include "proto/convert.h"

namespace commd::client {

/// What a call is planned for. Every rank must use the same for the same call, unless it fits.
struct Capacity {
  Shape shape;
  std::int64_t slot_bytes = 0;
  std::int64_t staging_bytes = 0;
  std::int64_t arena_bytes = 0;
  bool suspended = false;
  std::uint64_t generation = 0;
  std::uint64_t joint_changes = 0;     ///< As in Membership.
  std::int64_t asked_arena_bytes = 0;  ///< Before it was rounded up.

  static Capacity of(const v1::Membership& membership);

  /// Whether going here from `other` would only grow the buffer.
  [[nodiscard]] bool covers(const Capacity& other) const {
    return shape.max_tokens >= other.shape.max_tokens && shape.hidden >= other.shape.hidden &&
           shape.top_k >= other.shape.top_k && shape.is_like(other.shape) &&
           shape.role == other.shape.role && asked_arena_bytes >= other.asked_arena_bytes;
  }
};

}  // namespace commd::client
