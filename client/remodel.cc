#include "client/remodel.h"

#include <optional>

#include "kernels/core/fail.h"
#include "kernels/core/text.h"

namespace commd::client {

Remodel::Remodel(RankMemory& memory, const v1::Membership& next, std::span<UniqueFd> fds,
                 RankSet readies, std::uint64_t operation)
    : memory_(memory),
      layout_(next.layout()),
      owners_(ChunkOwners::mapped_by(memory.group.rank, next)) {
  if (fds.size() != count_chunks(layout_, owners_)) {
    fail(ErrorCode::kInternal, "the daemon sent {} descriptors for {} chunks", fds.size(),
         count_chunks(layout_, owners_));
  }
  for_each_chunk(layout_, owners_, [&](const ChunkPlace& place) {
    pieces_.push_back({place, PrivateFd(std::move(fds[pieces_.size()]))});
  });
  try {
    for (Piece& piece : pieces_) prepare(piece, readies, operation);
  } catch (...) {
    undo();
    throw;
  }
}

Remodel::~Remodel() { undo(); }

Remodel::Range Remodel::range_of(Region region, int rank) const {
  if (is_slot(region))
    return {*memory_.slots, Group::slot_offset(rank, parity_of(region)), Slot::kStrideBytes};
  Mapping& mapping = region == Region::kStaging ? memory_.staging : memory_.arena->mapping();
  return {mapping, 0, mapping.bytes()};
}

void Remodel::prepare(Piece& piece, RankSet readies, std::uint64_t operation) {
  const ChunkPlace& place = piece.place;
  const Range range = range_of(place.region, place.rank);
  const std::int64_t offset = range.begin + place.offset;
  if (place.offset + place.bytes > range.bytes) {
    fail(ErrorCode::kOutOfMemory,
         "it reserved addresses for {} when it joined, and {} is too much; join again",
         human_bytes(range.bytes), human_bytes(place.offset + place.bytes));
  }
  if (range.mapping.is_vacant(offset, place.bytes)) {
    range.mapping.map(offset, piece.fd.fd(), place.bytes);
    piece.mapped = true;
  }
  // Nothing reads staging before it writes it, and the arena wipes what it newly hands out.
  const std::int64_t live_bytes =
      place.region == Region::kArena ? std::min(memory_.arena->pinned_bytes() - offset, place.bytes)
                                     : 0;
  if (is_slot(place.region) ? !includes(readies, place.rank) : live_bytes <= 0) return;

  Platform& platform = memory_.platform;
  std::optional<Mapping> aside;
  std::byte* chunk =
      piece.mapped ? range.mapping.base() + offset
                   : aside.emplace(platform, memory_.device, place.bytes, piece.fd.fd()).base();
  if (is_slot(place.region)) {
    return initialise_slot_chunk(platform, memory_.device, chunk, place.offset, place.bytes,
                                 operation);
  }
  if (piece.mapped) return wipe_chunk(platform, memory_.device, chunk, live_bytes);
  // Tensors in a chunk that is replaced keep their values.
  platform.copy(memory_.device, chunk, range.mapping.base() + offset, live_bytes);
}

void Remodel::undo() noexcept {
  for (const Piece& piece : pieces_) {
    const Range range = range_of(piece.place.region, piece.place.rank);
    const std::int64_t offset = range.begin + piece.place.offset;
    if (piece.mapped) range.mapping.unmap(offset, offset + 1);
  }
}

void Remodel::apply() {
  std::vector<Piece> pieces = std::exchange(pieces_, {});
  for (const Region region : kRegions) {
    const RankSet ranks = is_slot(region) ? owners_.of_slots : owners_.of_staging_and_arena;
    const v1::Layout::Region& chunks = region_of(layout_, region);
    for (int rank = 0; rank < kMaxRanks; ++rank) {
      if (!includes(ranks, rank)) continue;
      // A piece that found its place vacant follows the kept chunks, with no old one after it.
      const bool appended = std::ranges::any_of(pieces, [&](const Piece& piece) {
        return piece.mapped && piece.place.region == region && piece.place.rank == rank;
      });
      const Range range = range_of(region, rank);
      if (!appended)
        range.mapping.unmap(range.begin + kept_bytes(chunks), range.begin + range.bytes);
    }
    if (!is_slot(region) && !memory_.is_inline())
      memory_.chunk_fds.at(static_cast<int>(region)).resize(chunks.kept());
  }
  for (Piece& piece : pieces) {
    const ChunkPlace& place = piece.place;
    const Range range = range_of(place.region, place.rank);
    if (!piece.mapped) range.mapping.map(range.begin + place.offset, piece.fd.fd(), place.bytes);
    if (!memory_.is_inline())
      memory_.chunk_fds.at(static_cast<int>(place.region)).push_back(std::move(piece.fd));
  }
}

}  // namespace commd::client
