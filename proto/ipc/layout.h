// Reading a v1::Layout.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "commd/v1/attach.pb.h"
#include "kernels/core/status_page.h"

namespace commd {

enum class Region : std::uint8_t { kStaging, kArena, kEvenSlot, kOddSlot };
inline constexpr std::array kRegions{Region::kStaging, Region::kArena, Region::kEvenSlot,
                                     Region::kOddSlot};

constexpr bool is_slot(Region region) { return region >= Region::kEvenSlot; }
constexpr int parity_of(Region slot) { return slot == Region::kOddSlot ? 1 : 0; }

const v1::Layout::Region& region_of(const v1::Layout& layout, Region region);
v1::Layout::Region& region_of(v1::Layout& layout, Region region);
std::int64_t size_bytes(const v1::Layout::Region& region);
std::int64_t kept_bytes(const v1::Layout::Region& region);

/// Bytes on each rank's device.
v1::MemoryUse memory_use(const v1::Layout& layout);

/// `layout` for a process that has none of it yet.
v1::Layout with_nothing_kept(v1::Layout layout);

struct ChunkPlace {
  int rank;
  Region region;
  int index;
  std::int64_t offset;  ///< Within the region.
  std::int64_t bytes;
};

/// Which chunks a process has to do with.
struct ChunkOwners {
  RankSet of_staging_and_arena;
  RankSet of_slots;

  /// What the worker of `rank` maps. Under daemon launch no worker gets the slots.
  static ChunkOwners mapped_by(int rank, const v1::Membership& membership);
  /// What that worker hands to a new daemon, which needs only what it launches on.
  static ChunkOwners handed_back_by(int rank, const v1::Membership& membership);
};

/// Visits the chunks that are not kept, in the order in which their descriptors travel.
void for_each_chunk(const v1::Layout& layout, ChunkOwners owners,
                    const std::function<void(const ChunkPlace&)>& visit);
std::size_t count_chunks(const v1::Layout& layout, ChunkOwners owners);

}  // namespace commd
