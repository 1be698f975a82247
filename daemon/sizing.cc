#include "daemon/sizing.h"

#include <algorithm>

#include "kernels/all_reduce/op.h"
#include "kernels/core/fail.h"
#include "proto/convert.h"
#include "proto/ipc/segments.h"

namespace commd::daemon {
namespace {

std::int64_t tensor_bytes(const v1::BufferSpec& spec) {
  const v1::AllReduceSpec& shape = spec.all_reduce();
  return shape.max_tokens() * shape.hidden() * element_bytes(from_proto(shape.dtype()));
}

std::int64_t wanted_bytes(const v1::BufferSpec& spec, Region region) {
  if (is_slot(region)) return all_reduce_slot_bytes(tensor_bytes(spec), spec.world_size());
  if (region == Region::kArena) return wanted_arena_bytes(spec);
  return spec.launch() == v1::LAUNCH_INLINE ? 0 : Staging::bytes_for(tensor_bytes(spec));
}

v1::Layout::Region refit(const v1::Layout::Region& current, std::int64_t bytes) {
  v1::Layout::Region next;
  for (const std::int64_t chunk_bytes : current.chunk_bytes()) {
    if (chunk_bytes > bytes) break;
    next.add_chunk_bytes(chunk_bytes);
    bytes -= chunk_bytes;
  }
  next.set_kept(next.chunk_bytes_size());
  if (bytes > 0) next.add_chunk_bytes(bytes);
  if (next.chunk_bytes_size() > kMaxChunks) {
    fail(ErrorCode::kOutOfMemory,
         "it has grown {} times, which is the limit; suspend and resume it to join the pieces",
         kMaxChunks - 1);
  }
  return next;
}

}  // namespace

std::int64_t wanted_arena_bytes(const v1::BufferSpec& spec) {
  constexpr std::int64_t kDefaultTensors = 4;
  if (spec.has_arena_bytes()) return spec.arena_bytes();
  return kDefaultTensors * round_up(tensor_bytes(spec), Staging::kAlignment) +
         Staging::kWeightBytes;
}

v1::Layout plan_layout(const v1::BufferSpec& spec, bool suspended, std::int64_t granularity,
                       const v1::Layout& current) {
  v1::Layout layout;
  layout.set_control_bytes(granularity);
  for (const Region region : kRegions) {
    region_of(layout, region) =
        refit(region_of(current, region),
              suspended ? 0 : round_up(wanted_bytes(spec, region), granularity));
  }
  return layout;
}

bool takes_memory(const v1::Layout& current, const v1::Layout& next) {
  return std::ranges::any_of(kRegions, [&](Region region) {
    return region_of(next, region).kept() < region_of(current, region).chunk_bytes_size();
  });
}

void validate_layout(const v1::Membership& membership, std::int64_t granularity) {
  const v1::Layout& layout = membership.layout();
  const v1::Layout whole = plan_layout(membership.spec(), membership.suspended(), granularity);
  const auto fits = [&](Region region) {
    const v1::Layout::Region& chunks = region_of(layout, region);
    const std::int64_t bytes = size_bytes(region_of(whole, region));
    // A slot's first chunk holds its control words.
    return chunks.chunk_bytes_size() <= kMaxChunks &&
           std::ranges::all_of(chunks.chunk_bytes(),
                               [&](std::int64_t chunk_bytes) {
                                 return chunk_bytes > 0 && chunk_bytes <= bytes &&
                                        chunk_bytes % granularity == 0;
                               }) &&
           size_bytes(chunks) == bytes &&
           (!is_slot(region) || bytes == 0 || chunks.chunk_bytes(0) >= Slot::kPayloadOffset);
  };
  if (layout.control_bytes() != whole.control_bytes() || !std::ranges::all_of(kRegions, fits)) {
    fail(ErrorCode::kInvalidArgument, "the worker's chunks do not add up to {}",
         summarise(membership.spec()));
  }
}

}  // namespace commd::daemon
