#include "proto/ipc/segments.h"

namespace commd {

std::unique_ptr<Mapping> map_slots(Platform& platform, std::vector<int> users,
                                   std::span<const UniqueFd> fds, std::int64_t slot_bytes) {
  const int world_size = static_cast<int>(fds.size()) / 2;
  auto slots =
      std::make_unique<Mapping>(platform, std::move(users), Group::slot_offset(world_size, 0));
  for (int index = 0; index < 2 * world_size; ++index) {
    slots->map(Group::slot_offset(index / 2, index % 2), fds[index], slot_bytes);
  }
  return slots;
}

void initialise_slots(Platform& platform, int device, const Group& group) {
  // Host kernels never look for empty words, so their payload pages stay untouched until used.
  const bool host = platform.backend() == v1::BACKEND_HOST;
  for (const int parity : {0, 1}) {
    platform.fill(device, group.slots + Group::slot_offset(group.rank, parity), Slot::kFillByte,
                  host ? Slot::kPayloadOffset : group.slot_bytes);
  }
  platform.fill(device, reinterpret_cast<std::byte*>(group.gate), 0, sizeof(Gate));
  platform.fill(device, reinterpret_cast<std::byte*>(&group.slot(group.rank, 0).barrier), 0,
                sizeof(HostBarrier));
}

}  // namespace commd
