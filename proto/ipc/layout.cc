#include "proto/ipc/layout.h"

#include <bit>
#include <numeric>

#include "proto/convert.h"

namespace commd {

const v1::Layout::Region& region_of(const v1::Layout& layout, Region region) {
  if (is_slot(region)) return layout.slot();
  return region == Region::kStaging ? layout.staging() : layout.arena();
}

v1::Layout::Region& region_of(v1::Layout& layout, Region region) {
  if (is_slot(region)) return *layout.mutable_slot();
  return region == Region::kStaging ? *layout.mutable_staging() : *layout.mutable_arena();
}

std::int64_t size_bytes(const v1::Layout::Region& region) {
  return std::reduce(region.chunk_bytes().begin(), region.chunk_bytes().end());
}

std::int64_t kept_bytes(const v1::Layout::Region& region) {
  return std::reduce(region.chunk_bytes().begin(), region.chunk_bytes().begin() + region.kept());
}

v1::MemoryUse memory_use(const v1::Layout& layout) {
  v1::MemoryUse memory;
  memory.set_protocol_bytes(layout.control_bytes() + 2 * size_bytes(layout.slot()) +
                            layout.relay_bytes());
  memory.set_staging_bytes(size_bytes(layout.staging()));
  memory.set_arena_bytes(size_bytes(layout.arena()));
  return memory;
}

std::int64_t total_bytes(const v1::Layout& layout, std::int64_t world_size) {
  return total_bytes(memory_use(layout)) * (world_size - std::popcount(layout.absent_ranks()));
}

v1::Layout with_nothing_kept(v1::Layout layout) {
  for (const Region region : kRegions) region_of(layout, region).set_kept(0);
  return layout;
}

ChunkOwners ChunkOwners::mapped_by(int rank, const v1::Membership& membership, RankSet renewed) {
  const v1::BufferSpec& spec = membership.spec();
  const RankSet all = first_ranks(spec.world_size());
  const bool is_inline = membership.launch() == v1::LAUNCH_INLINE;
  const bool reads_arenas = is_inline || spec.moe().shared_arenas();
  return {only(rank), reads_arenas ? all : only(rank), is_inline ? all : 0, renewed};
}

ChunkOwners ChunkOwners::handed_back_by(int rank, const v1::Membership& membership) {
  const RankSet served = membership.launch() == v1::LAUNCH_INLINE ? 0 : only(rank);
  return {served, only(rank)};
}

void for_each_chunk(const v1::Layout& layout, ChunkOwners owners,
                    const std::function<void(const ChunkPlace&)>& visit) {
  for (const Region region : kRegions) {
    const v1::Layout::Region& chunks = region_of(layout, region);
    for (int rank = 0; rank < kMaxRanks; ++rank) {
      if (!includes(owners.of(region) & ~layout.absent_ranks(), rank)) continue;
      const bool keeps = owners.keeps_any(region, rank);
      std::int64_t offset = keeps ? kept_bytes(chunks) : 0;
      for (int index = keeps ? chunks.kept() : 0; index < chunks.chunk_bytes_size(); ++index) {
        visit({rank, region, index, offset, chunks.chunk_bytes(index)});
        offset += chunks.chunk_bytes(index);
      }
    }
  }
}

std::size_t count_chunks(const v1::Layout& layout, ChunkOwners owners) {
  std::size_t count = 0;
  for_each_chunk(layout, owners, [&](const ChunkPlace&) { ++count; });
  return count;
}

}  // namespace commd
