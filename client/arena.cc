#include "client/arena.h"

#include "kernels/core/fail.h"
#include "kernels/core/text.h"

namespace commd::client {

Arena::Arena(Platform& platform, int device, const UniqueFd& fd, const v1::MemoryUse& sizes)
    : mapping_(platform, device, sizes.staging_bytes() + sizes.arena_bytes(), fd),
      staging_bytes_(sizes.staging_bytes()) {}

std::shared_ptr<std::byte> Arena::allocate(std::int64_t bytes) {
  if (bytes < 0) fail(ErrorCode::kInvalidArgument, "cannot allocate {} bytes", bytes);
  // Capped first, so that rounding cannot overflow.
  const std::int64_t needed =
      round_up(std::clamp<std::int64_t>(bytes, 1, mapping_.bytes() + 1), Staging::kAlignment);
  std::int64_t start = staging_bytes_;
  {
    const std::lock_guard lock(mutex_);
    std::int64_t used = 0;
    for (const auto& [begin, end] : taken_) {
      if (begin - start >= needed) break;
      start = end;
      used += end - begin;
    }
    if (start + needed > mapping_.bytes()) {
      fail(
          ErrorCode::kOutOfMemory,
          "the arena has no room for {}: {} of its {} is in use; drop tensors or raise arena_bytes",
          human_bytes(bytes), human_bytes(used), human_bytes(mapping_.bytes() - staging_bytes_));
    }
    taken_.emplace(start, start + needed);
  }
  return {base() + start, [self = shared_from_this(), start](std::byte*) {
            const std::lock_guard lock(self->mutex_);
            self->taken_.erase(start);
          }};
}

bool Arena::holds(const std::byte* data, std::int64_t bytes) const {
  const auto offset = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(data) -
                                                reinterpret_cast<std::uintptr_t>(base()));
  return offset >= staging_bytes_ && offset <= mapping_.bytes() - bytes;
}

}  // namespace commd::client
