#include "daemon/relay/lanes.h"

#include <set>

#include "daemon/spec/sizing.h"
#include "proto/ipc/relay.h"

namespace commd::daemon {

static_assert(sizeof(Lanes::Findings) <= SharedPage::kBytes);

Lanes::Lanes(Platform& platform, std::shared_ptr<const Storage> storage, const v1::BufferSpec& spec,
             int first_rank, GpuShare share)
    : spec(spec),
      topology(topology_of(spec)),
      share(share),
      storage_(std::move(storage)),
      findings_fd_(host_platform().allocate(0, SharedPage::kBytes)) {
  constexpr std::uint64_t kTimeoutNs = 60'000'000'000;
  const std::vector<int>& devices = storage_->devices();
  const std::int64_t slot_bytes = epilogue_slot_bytes(spec, platform.granularity());
  const std::int64_t relay_bytes = storage_->layout().relay_bytes() - 2 * slot_bytes;
  for (int local = 0; local < std::ssize(devices); ++local) {
    const int device = devices[local];
    const auto island = devices.begin() + beside(local, 0);
    const std::set distinct(island, island + topology.lanes);
    const std::vector users(distinct.begin(), distinct.end());
    Findings* found =
        pages_.try_emplace(device, platform, device, findings_fd_).first->second.device();
    Lane& lane = lanes_.emplace_back(Lane{first_rank + local,
                                          OperandMemory(platform, *storage_, local, users),
                                          std::make_unique<Mapping>(platform, users, relay_bytes)});
    lane.relay->map(0, platform.allocate(device, relay_bytes), relay_bytes);
    // Padding crosses to other nodes too.
    wipe_chunk(platform, device, lane.relay->base(), relay_bytes);
    lane.group.status = &found->status;
    lane.tally = &found->tallies[local];
    lane.loads = find_loads(platform, lane.operands.control(), storage_->page()->shared());
    if (slot_bytes == 0) continue;

    lane.slots = std::make_unique<Mapping>(platform, std::vector{device}, Group::slot_offset(1, 0));
    for (const int parity : {0, 1}) {
      const std::int64_t offset = Group::slot_offset(0, parity);
      lane.slots->map(offset, platform.allocate(device, slot_bytes), slot_bytes);
      initialise_slot_chunk(platform, device, lane.slots->base() + offset, 0, slot_bytes, 0);
    }
    lane.group.slots = lane.slots->base();
    lane.group.slot_bytes = slot_bytes;
    lane.group.gate = &lane.group.slot(0, 0).daemon_gate;
  }
  findings().status.ranks[0].timeout_ns = kTimeoutNs;
}

}  // namespace commd::daemon
