#pragma once

#include <cstddef>
#include <cstdint>

#include "commd/types.h"
#include "kernels/base/portable.h"

namespace commd {

/// Every rank's memory for tensors, as addresses in the launching process.
struct PeerArenas {
  std::byte* bases[kMaxRanks] = {};
  std::int64_t bytes = 0;

  /// -1 unless the `size` bytes at `data` lie in the arena of `rank`, and start on a packet.
  [[nodiscard]] std::int64_t offset_of(int rank, const std::byte* data, std::int64_t size) const {
    const auto offset = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(data) -
                                                  reinterpret_cast<std::uintptr_t>(bases[rank]));
    return offset >= 0 && offset <= bytes - size && offset % kPacketBytes == 0 ? offset : -1;
  }
};

/// Whether `bytes` from `offset` lie in memory that had `known_bytes` when the call was made or
/// captured. `mapped_bytes` is on the host, and so is read only if that is too little.
COMMD_HOST_DEVICE inline bool is_mapped(std::int64_t offset, std::int64_t bytes,
                                        std::int64_t known_bytes,
                                        const std::int64_t& mapped_bytes) {
  if (offset < 0 || offset % 16 != 0 || bytes < 0) return false;
  return offset <= known_bytes - bytes || offset <= load_sys(mapped_bytes) - bytes;
}

}  // namespace commd
