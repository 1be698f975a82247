#include "client/memory/arena.h"

#include <utility>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::client {

std::shared_ptr<std::byte> Arena::allocate(std::int64_t bytes, std::int64_t arena_bytes) {
  if (bytes < 0) fail_invalid("cannot allocate {} bytes", bytes);
  // Capped first, so that rounding cannot overflow.
  const std::int64_t needed =
      round_up(std::clamp<std::int64_t>(bytes, 1, arena_bytes + 1), Staging::kAlignment);
  std::int64_t start = 0;
  std::int64_t reached = 0;
  {
    const std::lock_guard lock(mutex_);
    std::int64_t used = 0;
    for (const auto& [begin, end] : taken_) {
      if (begin - start >= needed) break;
      start = end;
      used += end - begin;
    }
    if (start + needed > arena_bytes) {
      fail(
          ErrorCode::kOutOfMemory,
          "the arena has no room for {}: {} of its {} is in use; drop tensors or raise arena_bytes",
          human_bytes(bytes), human_bytes(used), human_bytes(arena_bytes));
    }
    taken_.emplace(start, start + needed);
    reached = std::exchange(pinned_bytes_, std::max(pinned_bytes_, start + needed));
  }
  std::shared_ptr<std::byte> block{mapping_.base() + start,
                                   [self = shared_from_this(), start](std::byte*) {
                                     const std::lock_guard lock(self->mutex_);
                                     self->taken_.erase(start);
                                   }};
  if (start + needed > reached)
    wipe_chunk(platform_, device_, mapping_.base() + reached, start + needed - reached);
  return block;
}

std::int64_t Arena::pinned_bytes() {
  const std::lock_guard lock(mutex_);
  return pinned_bytes_;
}

void Arena::unpin_dropped() {
  const std::lock_guard lock(mutex_);
  pinned_bytes_ = taken_.empty() ? 0 : taken_.rbegin()->second;
}

}  // namespace commd::client
