#include "daemon/storage.h"

#include <sys/eventfd.h>

#include "kernels/all_reduce/op.h"
#include "kernels/core/fail.h"
#include "kernels/core/text.h"
#include "proto/convert.h"

namespace commd::daemon {

Sizes Sizes::of(const v1::BufferSpec& spec, std::int64_t granularity) {
  constexpr std::int64_t kDefaultArenaTensors = 4;
  const v1::AllReduceSpec& shape = spec.all_reduce();
  const std::int64_t tensor_bytes =
      shape.max_tokens() * shape.hidden() * element_bytes(from_proto(shape.dtype()));
  const std::int64_t wanted_arena_bytes =
      spec.has_arena_bytes() ? spec.arena_bytes()
                             : kDefaultArenaTensors * round_up(tensor_bytes, Staging::kAlignment) +
                                   Staging::kWeightBytes;

  Sizes sizes;
  sizes.control_bytes = granularity;
  sizes.slot_bytes = round_up(all_reduce_slot_bytes(tensor_bytes, spec.world_size()), granularity);
  sizes.staging_bytes = spec.launch() == v1::LAUNCH_INLINE ? 0 : Staging::bytes_for(tensor_bytes);
  const std::int64_t chunk_bytes =
      std::max<std::int64_t>(sizes.staging_bytes + wanted_arena_bytes, 1);
  sizes.arena_bytes = round_up(chunk_bytes, granularity) - sizes.staging_bytes;
  return sizes;
}

v1::MemoryUse Sizes::memory_use() const {
  v1::MemoryUse memory;
  memory.set_protocol_bytes(control_bytes + 2 * slot_bytes);
  memory.set_staging_bytes(staging_bytes);
  memory.set_arena_bytes(arena_bytes);
  return memory;
}

Storage::Storage(Platform& platform, const v1::BufferSpec& spec, std::vector<int> devices)
    : sizes_(Sizes::of(spec, platform.granularity())),
      devices_(std::move(devices)),
      page_fd_(host_platform().allocate(0, SharedPage::kBytes)),
      page_(host_platform(), 0, page_fd_),
      doorbell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!doorbell_) fail_errno("create an eventfd");
  const std::int64_t rank_bytes = total_bytes(sizes_.memory_use());
  int rank = 0;
  try {
    platform.check_room(rank_bytes * spec.world_size());
    for (; rank < spec.world_size(); ++rank) {
      const auto allocate = [&](std::int64_t bytes) {
        return platform.allocate(devices_.at(rank), bytes);
      };
      arenas_.push_back(allocate(sizes_.arena_chunk_bytes()));
      controls_.push_back(allocate(sizes_.control_bytes));
      slots_.push_back(allocate(sizes_.slot_bytes));
      slots_.push_back(allocate(sizes_.slot_bytes));
    }
  } catch (const Error& error) {
    fail(error.code(), "no room for {} x {} on {}: {}; lower max_tokens or arena_bytes",
         spec.world_size(), human_bytes(rank_bytes),
         platform.devices().at(devices_.at(rank)).uuid(), error.what());
  }
}

std::vector<int> Storage::fds_for(int rank, v1::Launch launch) const {
  std::vector fds{page_fd_.get(), doorbell_.get(), control(rank).get(), arena(rank).get()};
  if (launch != v1::LAUNCH_INLINE) return fds;
  for (const UniqueFd& slot : slots_) fds.push_back(slot.get());
  return fds;
}

}  // namespace commd::daemon
