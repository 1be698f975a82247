#include "client/rank_memory.h"

namespace commd::client {

RankMemory::RankMemory(Platform& platform, int device, int rank,
                       const v1::AttachResponse::Grant& grant, std::vector<UniqueFd> fds)
    : device(device),
      page(platform, device, fds.at(kPageFd)),
      doorbell(std::move(fds.at(kDoorbellFd))),
      control(platform, device, grant.control_bytes(), fds.at(kControlFd)),
      arena(std::make_shared<Arena>(platform, device, fds.at(kArenaFd), grant.buffer().memory())),
      group{nullptr,
            reinterpret_cast<Gate*>(control.base()),
            &page.device()->status,
            grant.slot_bytes(),
            rank,
            grant.buffer().spec().world_size()},
      share{grant.sm_count(), grant.ranks_per_gpu()},
      waits_on_stream(platform.backend() == v1::BACKEND_CUDA &&
                      grant.buffer().launch() == v1::LAUNCH_DAEMON &&
                      !grant.concurrent_with_daemon()) {
  if (grant.buffer().launch() == v1::LAUNCH_INLINE) {
    slots = map_slots(platform, {device}, std::span(fds).subspan(kFirstSlotFd), grant.slot_bytes());
    group.slots = slots->base();
    initialise_slots(platform, device, group);
  } else {
    platform.fill(device, control.base(), 0, sizeof(Gate));
  }
}

}  // namespace commd::client
