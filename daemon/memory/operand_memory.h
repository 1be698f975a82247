#pragma once

#include <memory>
#include <vector>

#include "daemon/memory/storage.h"

namespace commd::daemon {

/// A rank's control words, staging and arena, mapped in the daemon one after another.
class OperandMemory {
 public:
  OperandMemory(Platform& platform, const Storage& storage, int rank, std::vector<int> users) {
    const v1::Layout& layout = storage.layout();
    const std::int64_t staging_bytes = size_bytes(layout.staging());
    const std::int64_t arena_bytes = size_bytes(layout.arena());
    const std::int64_t arena_offset = layout.control_bytes() + staging_bytes;
    mapping_ = std::make_unique<Mapping>(platform, std::move(users), arena_offset + arena_bytes);
    mapping_->map(0, storage.control(rank), layout.control_bytes());
    for_each_chunk(layout, {only(rank), only(rank)}, [&](const ChunkPlace& place) {
      const bool in_arena = place.region == Region::kArena;
      mapping_->map((in_arena ? arena_offset : layout.control_bytes()) + place.offset,
                    storage.chunk(place), place.bytes);
    });
    regions_ = {std::span(control() + layout.control_bytes(), staging_bytes),
                std::span(control() + arena_offset, arena_bytes)};
  }

  [[nodiscard]] std::byte* control() const { return mapping_->base(); }
  [[nodiscard]] const OperandRegions& regions() const { return regions_; }

 private:
  std::unique_ptr<Mapping> mapping_;
  OperandRegions regions_;
};

}  // namespace commd::daemon
