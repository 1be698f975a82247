#include "client/memory/pending_remap.h"

#include <optional>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::client {

PendingRemap::PendingRemap(RankMemory& memory, const v1::Membership& next, std::span<UniqueFd> fds,
                           RankSet readies, std::uint64_t operation, RankSet renewed)
    : memory_(memory),
      layout_(next.layout()),
      owners_(ChunkOwners::mapped_by(memory.group.rank, next, renewed)),
      handed_back_(ChunkOwners::handed_back_by(memory.group.rank, next)),
      slot_bytes_(load_sys(memory.own_status().mapped_slot_bytes)),
      arena_bytes_(load_sys(memory.own_status().mapped_arena_bytes)) {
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
  // A peer that hears the decision first may offer rows in the new chunks.
  if (size_bytes(layout_.slot()) >= slot_bytes_ && size_bytes(layout_.arena()) >= arena_bytes_)
    show_mapped(size_bytes(layout_.slot()), size_bytes(layout_.arena()));
}

void PendingRemap::show_mapped(std::int64_t slot_bytes, std::int64_t arena_bytes) const noexcept {
  store_sys(memory_.own_status().mapped_slot_bytes, slot_bytes);
  store_sys(memory_.own_status().mapped_arena_bytes, arena_bytes);
}

PendingRemap::~PendingRemap() { undo(); }

PendingRemap::Range PendingRemap::range_of(Region region, int rank) const {
  if (is_slot(region))
    return {*memory_.slots, Group::slot_offset(rank, parity_of(region)), Slot::kStrideBytes};
  Mapping& arena =
      rank == memory_.group.rank ? memory_.arena->mapping() : *memory_.peer_arenas.at(rank);
  Mapping& mapping = region == Region::kStaging ? memory_.staging : arena;
  return {mapping, 0, mapping.bytes()};
}

void PendingRemap::prepare(Piece& piece, RankSet readies, std::uint64_t operation) {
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
      place.region == Region::kArena && place.rank == memory_.group.rank
          ? std::min(memory_.arena->pinned_bytes() - offset, place.bytes)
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

void PendingRemap::undo() noexcept {
  show_mapped(slot_bytes_, arena_bytes_);
  for (const Piece& piece : pieces_) {
    const Range range = range_of(piece.place.region, piece.place.rank);
    const std::int64_t offset = range.begin + piece.place.offset;
    if (piece.mapped) range.mapping.unmap(offset, offset + 1);
  }
  memory_.cover_arenas();
}

void PendingRemap::apply() {
  std::vector<Piece> pieces = std::exchange(pieces_, {});
  for (const Region region : kRegions) {
    const v1::Layout::Region& chunks = region_of(layout_, region);
    for (int rank = 0; rank < kMaxRanks; ++rank) {
      if (!includes(owners_.of(region), rank)) continue;
      const Range range = range_of(region, rank);
      const std::int64_t kept = owners_.keeps_any(region, rank) ? kept_bytes(chunks) : 0;
      // A piece that found its place vacant has no old chunk after it.
      std::int64_t end = range.bytes;
      for (const Piece& piece : pieces) {
        if (piece.mapped && piece.place.region == region && piece.place.rank == rank)
          end = std::min(end, piece.place.offset);
      }
      range.mapping.unmap(range.begin + kept, range.begin + end);
    }
    if (handed_back_.of(region) != 0)
      memory_.chunk_fds.at(static_cast<int>(region)).resize(chunks.kept());
  }
  for (Piece& piece : pieces) {
    const ChunkPlace& place = piece.place;
    const Range range = range_of(place.region, place.rank);
    if (!piece.mapped) range.mapping.map(range.begin + place.offset, piece.fd.fd(), place.bytes);
    if (includes(handed_back_.of(place.region), place.rank))
      memory_.chunk_fds.at(static_cast<int>(place.region)).push_back(std::move(piece.fd));
  }
  slot_bytes_ = size_bytes(layout_.slot());
  if (layout_.slot().kept() == 0) {
    store_sys(memory_.own_status().mapped_ranks,
              slot_bytes_ == 0 ? 0 : owners_.of_slots & ~layout_.absent_ranks());
  }
  arena_bytes_ = size_bytes(layout_.arena());
  show_mapped(slot_bytes_, arena_bytes_);
  memory_.cover_arenas();
}

}  // namespace commd::client
