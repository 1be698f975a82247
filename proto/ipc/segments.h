// The pieces of a buffer's memory, and how a process maps them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/core/group.h"
#include "proto/ipc/mailbox.h"
#include "proto/ipc/mapping.h"

namespace commd {

/// Covers SharedPage, Gate, Slot, Staging and GrantedFd.
inline constexpr std::uint32_t kLayoutVersion = 1;

/// The order of the descriptors that a token buys. For inline launch, every rank's two slots
/// follow.
enum GrantedFd : std::uint8_t { kPageFd, kDoorbellFd, kControlFd, kArenaFd, kFirstSlotFd };

/// The start of the arena, where daemon launch keeps copies of operands that lie elsewhere.
struct Staging {
  static constexpr std::int64_t kWeightBytes = kMaxHidden * 4;
  static constexpr std::int64_t kAlignment = 256;

  std::byte* base;
  std::int64_t bytes;

  /// Room for the weight and two tensors, each at least the widest row.
  static std::int64_t bytes_for(std::int64_t tensor_bytes) {
    return kWeightBytes + 2 * round_up(std::max(tensor_bytes, kWeightBytes), kAlignment);
  }
  [[nodiscard]] std::int64_t tensor_bytes() const { return (bytes - kWeightBytes) / 2; }
  [[nodiscard]] std::byte* weight() const { return base; }
  [[nodiscard]] std::byte* tensor(int index) const {
    return base + kWeightBytes + index * tensor_bytes();
  }
};

/// The shared page, as the CPU and as one device address it.
class PageView {
 public:
  PageView(Platform& platform, int device, const UniqueFd& fd)
      : mapping_(host_platform(), 0, SharedPage::kBytes, fd),
        exposed_(platform.expose(device, mapping_.base(), SharedPage::kBytes)) {}

  [[nodiscard]] SharedPage& host() const { return *reinterpret_cast<SharedPage*>(mapping_.base()); }
  [[nodiscard]] SharedPage* device() const { return static_cast<SharedPage*>(exposed_.get()); }

 private:
  Mapping mapping_;
  std::shared_ptr<void> exposed_;
};

/// Maps every rank's two slots as Group expects them.
std::unique_ptr<Mapping> map_slots(Platform& platform, std::vector<int> users,
                                   std::span<const UniqueFd> fds, std::int64_t slot_bytes);

/// Readies the slots of `group`'s rank, which are on `device`, for their first operation.
void initialise_slots(Platform& platform, int device, const Group& group);

}  // namespace commd
