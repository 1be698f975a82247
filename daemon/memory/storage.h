#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "proto/ipc/layout.h"
#include "proto/ipc/segments.h"

namespace commd::daemon {

/// The host memory of one group of workers. It outlasts every change to the rest.
struct Page {
  Page();
  /// From a returning worker.
  Page(UniqueFd page_fd, UniqueFd doorbell_fd);

  [[nodiscard]] SharedPage& shared() const { return view.host(); }

  UniqueFd fd;
  UniqueFd doorbell;
  PageView view;
};

/// A buffer's memory, held by descriptors alone. A change makes a new one, which shares the chunks
/// that are kept. Rank r's memory is on devices[r], which is kNoDevice if the layout has it absent.
class Storage {
 public:
  /// Has no chunk yet.
  Storage(Platform& platform, std::vector<int> devices, const v1::Layout& layout,
          std::shared_ptr<const Page> page);

  // Both are all or nothing.
  static std::shared_ptr<Storage> create(Platform& platform, std::vector<int> devices,
                                         const v1::Layout& layout);
  /// Nothing is kept for the `renewed` ranks.
  [[nodiscard]] std::shared_ptr<Storage> changed(std::vector<int> devices, const v1::Layout& next,
                                                 RankSet renewed) const;

  /// Takes the control words and the chunks of `owners` from a returning worker. Throws unless they
  /// are safe to map.
  void adopt(int rank, ChunkOwners owners, std::span<UniqueFd> fds);

  [[nodiscard]] const v1::Layout& layout() const { return layout_; }
  [[nodiscard]] std::int64_t rank_bytes() const;
  [[nodiscard]] std::int64_t all_bytes() const { return total_bytes(layout_, std::ssize(ranks_)); }
  [[nodiscard]] const std::vector<int>& devices() const { return devices_; }
  [[nodiscard]] const std::shared_ptr<const Page>& page() const { return page_; }
  [[nodiscard]] const UniqueFd& control(int rank) const { return *ranks_.at(rank).control; }
  [[nodiscard]] const UniqueFd& chunk(const ChunkPlace& place) const;

  /// The chunks of `owners` that `layout` does not keep.
  [[nodiscard]] std::vector<int> chunk_fds(const v1::Layout& layout, ChunkOwners owners) const;
  /// What a Grant's token stands for.
  [[nodiscard]] std::vector<int> granted_fds(int rank, ChunkOwners owners) const;

 private:
  /// Null after a restart where the daemon has no use for it; the workers keep the memory alive.
  using Chunk = std::shared_ptr<const UniqueFd>;

  struct Rank {
    Chunk control;
    std::array<std::vector<Chunk>, kRegions.size()> regions;
  };

  Chunk& chunk_at(const ChunkPlace& place);
  void allocate(const v1::Layout& next, RankSet renewed);

  Platform& platform_;
  std::vector<int> devices_;
  v1::Layout layout_;  // With nothing kept.
  std::shared_ptr<const Page> page_;
  std::vector<Rank> ranks_;
};

}  // namespace commd::daemon
