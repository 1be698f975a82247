#include "daemon/spec/sizing.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/all_reduce/op.h"
#include "kernels/base/fail.h"
#include "kernels/moe/plan.h"
#include "proto/ipc/relay.h"
#include "proto/ipc/segments.h"

namespace commd::daemon {
namespace {

std::int64_t tensor_bytes(const Shape& shape) { return shape.max_tokens * shape.row_bytes(); }

/// Room for all operands of a call that receives `rows`, if each rank has `tokens`.
std::int64_t moe_call_bytes(const Shape& shape, int world_size, std::int64_t tokens,
                            std::int64_t rows) {
  constexpr std::int64_t kOwnTensors = 3;  // A combine's output and biases.
  const std::int64_t row_bytes = shape.row_bytes() + kMoeSideBytes + 12 * shape.top_k;
  const HandleLayout handle(shape.num_experts, world_size, static_cast<int>(tokens), shape.top_k);
  return (rows + kOwnTensors * tokens) * row_bytes + 2 * std::int64_t{handle.words} * 4 + 64 * kKiB;
}

/// Decode has room for the batched layout. Prefill has room for the flat one, or for a grouped one
/// with twice a rank's fair share.
std::int64_t moe_staging_bytes(const Shape& shape, int world_size) {
  constexpr std::int64_t kMixedDecodeTokens = 128;
  const auto decode = [&](std::int64_t tokens) {
    return moe_call_bytes(shape, world_size, tokens,
                          ExpertRanges(shape.num_experts, world_size).most() * world_size * tokens);
  };
  if (shape.role == Role::kDecode) return decode(shape.max_tokens);
  const std::int64_t prefill =
      moe_call_bytes(shape, world_size, shape.max_tokens,
                     std::max(world_size, 2 * shape.top_k) * shape.max_tokens);
  return shape.role == Role::kPrefill
             ? prefill
             : std::max(prefill, decode(std::min(shape.max_tokens, kMixedDecodeTokens)));
}

std::int64_t most_slot_bytes(const v1::BufferSpec& spec) {
  return spec.has_moe() ? kMaxMoeSlotBytes : Slot::kMaxBytes;
}

std::int64_t wanted_bytes(const v1::BufferSpec& spec, Region region) {
  const Shape shape = shape_of(spec);
  if (region == Region::kArena) return wanted_arena_bytes(spec);
  if (is_slot(region)) {
    if (is_relayed(spec)) return 0;
    // What is bound for multicast cannot grow.
    if (shape.multicast) return Slot::kMaxBytes;
    return shape.moe ? moe_slot_bytes(shape.role, spec.world_size(), shape.max_tokens,
                                      shape.row_bytes(), shape.top_k)
                     : all_reduce_slot_bytes(tensor_bytes(shape), spec.world_size());
  }
  if (spec.launch() == v1::LAUNCH_INLINE) return 0;
  return shape.moe ? moe_staging_bytes(shape, count_ranks(spec))
                   : Staging::bytes_for(tensor_bytes(shape));
}

// Each growth adds a chunk, and each chunk is a file descriptor and a mapping in every process. So
// after the first few, each adds at least an eighth, and no size that is valid reaches the most.
constexpr int kExactChunks = 32;
constexpr int kMaxChunks = 256;

v1::Layout::Region refit(const v1::Layout::Region& current, std::int64_t bytes,
                         std::int64_t granularity, std::int64_t most_bytes) {
  v1::Layout::Region next;
  std::int64_t kept_bytes = 0;
  for (const std::int64_t chunk_bytes : current.chunk_bytes()) {
    const bool is_padding = next.chunk_bytes_size() >= kExactChunks && kept_bytes < bytes &&
                            kept_bytes + chunk_bytes <= with_padding(bytes, granularity);
    if (kept_bytes + chunk_bytes > bytes && !is_padding) break;
    next.add_chunk_bytes(chunk_bytes);
    kept_bytes += chunk_bytes;
  }
  next.set_kept(next.chunk_bytes_size());
  if (kept_bytes >= bytes) return next;
  const std::int64_t padded_bytes =
      std::min(round_up(kept_bytes + kept_bytes / 8, granularity), most_bytes);
  next.add_chunk_bytes(std::max(bytes, next.kept() < kExactChunks ? 0 : padded_bytes) - kept_bytes);
  return next;
}

std::int64_t relay_bytes(const v1::BufferSpec& spec, const v1::Layout& layout, bool suspended) {
  if (!is_relayed(spec) || suspended) return 0;
  const std::int64_t granularity = layout.control_bytes();
  // A worker cuts an all-reduce into parts of which two fit in staging.
  const std::int64_t bytes = spec.has_moe() ? room_of(topology_of(spec), shape_of(spec)).bytes
                                            : size_bytes(layout.staging()) / 2;
  return round_up(bytes, granularity) + 2 * epilogue_slot_bytes(spec, granularity);
}

}  // namespace

std::int64_t wanted_arena_bytes(const v1::BufferSpec& spec) {
  constexpr std::int64_t kDefaultTensors = 4;
  if (spec.has_arena_bytes()) return spec.arena_bytes();
  const Shape shape = shape_of(spec);
  if (shape.moe)
    return moe_call_bytes(shape, count_ranks(spec), shape.max_tokens,
                          2 * count_ranks(spec) * shape.max_tokens);
  return kDefaultTensors * round_up(tensor_bytes(shape), Staging::kAlignment) +
         Staging::kWeightBytes;
}

std::int64_t epilogue_slot_bytes(const v1::BufferSpec& spec, std::int64_t granularity) {
  return spec.has_moe() ? 0 : round_up(all_reduce_slot_bytes(0, 1), granularity);
}

v1::Layout plan_layout(const v1::BufferSpec& spec, bool suspended, std::int64_t granularity,
                       const v1::Layout& current) {
  v1::Layout layout;
  layout.set_control_bytes(granularity);
  for (const Region region : kRegions) {
    region_of(layout, region) =
        refit(region_of(current, region),
              suspended ? 0 : round_up(wanted_bytes(spec, region), granularity), granularity,
              is_slot(region) ? most_slot_bytes(spec) : std::numeric_limits<std::int64_t>::max());
  }
  layout.set_relay_bytes(relay_bytes(spec, layout, suspended));
  return layout;
}

std::int64_t count_descriptors(const v1::Layout& layout, int world_size) {
  constexpr int kForPages = 3;
  const RankSet present = first_ranks(world_size) & ~layout.absent_ranks();
  return kForPages + std::popcount(present) +
         static_cast<std::int64_t>(
             count_chunks(with_nothing_kept(layout), ChunkOwners::all_of(present)));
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
           size_bytes(chunks) >= bytes && size_bytes(chunks) <= with_padding(bytes, granularity) &&
           (!is_slot(region) ||
            size_bytes(chunks) <= std::max(bytes, most_slot_bytes(membership.spec()))) &&
           (!is_slot(region) || bytes == 0 || chunks.chunk_bytes(0) >= Slot::kPayloadOffset);
  };
  if (layout.control_bytes() != whole.control_bytes() || !std::ranges::all_of(kRegions, fits) ||
      layout.relay_bytes() != relay_bytes(membership.spec(), layout, membership.suspended())) {
    fail_invalid("the worker's chunks do not add up to {}", summarise(membership.spec()));
  }
}

}  // namespace commd::daemon
