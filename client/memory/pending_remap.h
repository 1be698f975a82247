#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "client/memory/rank_memory.h"

namespace commd::client {

/// A change to a rank's memory. Building one does all that can be done while the old memory is in
/// use, and dropping it undoes that.
///
/// New slot chunks are made ready here, so that peers can write to them as soon as they hear the
/// decision, whether or not their owner has.
class PendingRemap {
 public:
  /// `fds` are the chunks that `next` does not keep. It readies the slots of the ranks in
  /// `readies`, which have finished `operation` operations. The `renewed` ranks keep no arena.
  PendingRemap(RankMemory& memory, const v1::Membership& next, std::span<UniqueFd> fds,
               RankSet readies, std::uint64_t operation, RankSet renewed = 0);
  ~PendingRemap();
  PendingRemap(const PendingRemap&) = delete;
  PendingRemap& operator=(const PendingRemap&) = delete;

  /// Nothing may be using the chunks that are not kept.
  void apply();

 private:
  struct Piece {
    ChunkPlace place;
    PrivateFd fd;
    bool mapped = false;
  };

  struct Range {
    Mapping& mapping;
    std::int64_t begin;
    std::int64_t bytes;
  };

  [[nodiscard]] Range range_of(Region region, int rank) const;
  void prepare(Piece& piece, RankSet readies, std::uint64_t operation);
  void undo() noexcept;
  void show_mapped(std::int64_t slot_bytes, std::int64_t arena_bytes) const noexcept;

  RankMemory& memory_;
  v1::Layout layout_;
  ChunkOwners owners_;
  ChunkOwners handed_back_;
  // What stays mapped if this is dropped.
  std::int64_t slot_bytes_;
  std::int64_t arena_bytes_;
  std::vector<Piece> pieces_;
};

}  // namespace commd::client
