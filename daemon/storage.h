#pragma once

#include <cstdint>
#include <vector>

#include "commd/v1/buffer.pb.h"
#include "proto/ipc/segments.h"

namespace commd::daemon {

/// The sizes of one rank's chunks.
struct Sizes {
  std::int64_t control_bytes = 0;
  std::int64_t slot_bytes = 0;
  std::int64_t staging_bytes = 0;
  std::int64_t arena_bytes = 0;

  /// `spec` must be valid.
  static Sizes of(const v1::BufferSpec& spec, std::int64_t granularity);

  /// Staging and the arena share a chunk.
  [[nodiscard]] std::int64_t arena_chunk_bytes() const { return staging_bytes + arena_bytes; }
  [[nodiscard]] v1::MemoryUse memory_use() const;
};

/// A buffer's memory, held by descriptors alone. It serves one group of workers.
class Storage {
 public:
  /// Rank r's memory goes on devices[r]. All or nothing.
  Storage(Platform& platform, const v1::BufferSpec& spec, std::vector<int> devices);

  [[nodiscard]] const Sizes& sizes() const { return sizes_; }
  [[nodiscard]] const std::vector<int>& devices() const { return devices_; }
  [[nodiscard]] SharedPage& page() const { return page_.host(); }

  [[nodiscard]] const UniqueFd& page_fd() const { return page_fd_; }
  [[nodiscard]] const UniqueFd& doorbell() const { return doorbell_; }
  [[nodiscard]] const UniqueFd& control(int rank) const { return controls_.at(rank); }
  [[nodiscard]] const UniqueFd& arena(int rank) const { return arenas_.at(rank); }
  [[nodiscard]] const std::vector<UniqueFd>& slots() const { return slots_; }

  /// In the order of GrantedFd. Under daemon launch no worker gets the slots.
  [[nodiscard]] std::vector<int> fds_for(int rank, v1::Launch launch) const;

 private:
  Sizes sizes_;
  std::vector<int> devices_;
  UniqueFd page_fd_;
  PageView page_;
  UniqueFd doorbell_;
  std::vector<UniqueFd> controls_;
  std::vector<UniqueFd> arenas_;
  std::vector<UniqueFd> slots_;
};

}  // namespace commd::daemon
