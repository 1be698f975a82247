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

/// Over the ranks that have memory.
std::int64_t total_bytes(const v1::Layout& layout, std::int64_t world_size);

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
  RankSet of_staging = 0;
  RankSet of_arenas = 0;
  RankSet of_slots = 0;
  /// Ranks of whose arenas nothing is kept, whatever the layout says.
  RankSet renewed = 0;

  [[nodiscard]] RankSet of(Region region) const {
    if (is_slot(region)) return of_slots;
    return region == Region::kStaging ? of_staging : of_arenas;
  }
  [[nodiscard]] bool keeps_any(Region region, int rank) const {
    return region != Region::kArena || !includes(renewed, rank);
  }

  static ChunkOwners all_of(RankSet ranks) { return {ranks, ranks, ranks}; }
  /// What the worker of `rank` maps. Under daemon launch no worker gets the slots. Kernels that it
  /// launches itself use its peers' arenas.
  static ChunkOwners mapped_by(int rank, const v1::Membership& membership, RankSet renewed = 0);
  /// What that worker hands to a new daemon, which needs what it launches on, and what a
  /// replacement for another rank would map.
  static ChunkOwners handed_back_by(int rank, const v1::Membership& membership);
};

/// Visits the chunks that are not kept, of the ranks that have memory, in the order in which their
/// descriptors travel.
void for_each_chunk(const v1::Layout& layout, ChunkOwners owners,
                    const std::function<void(const ChunkPlace&)>& visit);
std::size_t count_chunks(const v1::Layout& layout, ChunkOwners owners);

}  // namespace commd
