// The pieces of a buffer's memory, and how a process maps them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "kernels/core/group.h"
#include "proto/ipc/shared_page.h"
#include "proto/platform/mapping.h"

namespace commd {

/// Of SharedPage, Gate, Slot, MoeSlot, Staging, the order of descriptors and attach.proto.
inline constexpr std::uint32_t kLayoutVersion = 9;

/// Throws kMismatch, and says which side to upgrade, unless the versions are the same.
void require_same_layout(std::uint32_t of_client, std::uint32_t of_daemon);

/// The first descriptors of a Grant. Its chunks follow, in the order of for_each_chunk().
enum GrantedFd : std::uint8_t { kPageFd, kDoorbellFd, kControlFd, kFirstChunkFd };

/// Where daemon launch keeps copies of operands that lie outside the arena: for an all-reduce, two
/// weights and a factor, then two tensors, then any codes and scales. Their places depend on the
/// call alone, so they hold when staging grows.
struct Staging {
  static constexpr std::int64_t kWeightBytes = kMaxHidden * 4;
  static constexpr std::int64_t kAlignment = 256;
  static constexpr std::int64_t kFactorOffset = 2 * kWeightBytes;
  static constexpr std::int64_t kHeadBytes = kFactorOffset + kAlignment;

  static std::int64_t tensor_offset(int index, std::int64_t tensor_bytes) {
    return kHeadBytes + index * round_up(tensor_bytes, kAlignment);
  }
  /// Room for two such tensors, and for the widest row with its codes and scales.
  static std::int64_t bytes_for(std::int64_t tensor_bytes) {
    return tensor_offset(2, std::max(tensor_bytes, 2 * kWeightBytes));
  }
  /// How many rows fit, if each also has `narrow_bytes` of codes and scales.
  static std::int64_t rows(std::int64_t staging_bytes, std::int64_t row_bytes,
                           std::int64_t narrow_bytes) {
    const std::int64_t room = staging_bytes - kHeadBytes;
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): no valid row is empty
    if (narrow_bytes == 0) return room / 2 / kAlignment * kAlignment / row_bytes;
    return (room - 3 * kAlignment) / (2 * row_bytes + narrow_bytes);
  }
};

/// A page of host memory that holds a `Page`, as the CPU and as one device address it.
template <class Page>
class ExposedPage {
 public:
  ExposedPage(Platform& platform, int device, const UniqueFd& fd) : ExposedPage(platform, device) {
    map(&fd);
  }
  /// Only the addresses.
  ExposedPage(Platform& platform, int device) : platform_(platform), device_(device) {}

  /// Replaces the page, at the same host address. With no `fd`, it is zeros that no other process
  /// has. No kernel may be using it.
  void map(const UniqueFd* fd) {
    exposed_.reset();
    mapping_.clear();
    fd != nullptr ? mapping_.map(0, *fd, SharedPage::kBytes) : mapping_.map_private();
    exposed_ = platform_.expose(device_, mapping_.base(), SharedPage::kBytes);
  }

  [[nodiscard]] Page& host() const { return *reinterpret_cast<Page*>(mapping_.base()); }
  [[nodiscard]] Page* device() const { return static_cast<Page*>(exposed_.get()); }

 private:
  Platform& platform_;
  int device_;
  Mapping mapping_{host_platform(), {0}, SharedPage::kBytes};
  std::shared_ptr<void> exposed_;
};
using PageView = ExposedPage<SharedPage>;

/// A GPU counts in its control memory, and the worker copies that to the page now and then.
inline std::uint64_t* find_loads(const Platform& platform, std::byte* control, SharedPage& page) {
  return platform.backend() == v1::BACKEND_HOST
             ? page.loads.words
             : reinterpret_cast<std::uint64_t*>(control + sizeof(Gate));
}

/// Readies a chunk on `device` that will lie `offset` bytes into a slot. If that is 0, the rank
/// must have finished `operation` operations, give or take some thousands that followed.
void initialise_slot_chunk(Platform& platform, int device, std::byte* chunk, std::int64_t offset,
                           std::int64_t bytes, std::uint64_t operation);

/// Makes sure that a new chunk shows nothing of its earlier use.
void wipe_chunk(Platform& platform, int device, std::byte* chunk, std::int64_t bytes);

}  // namespace commd
