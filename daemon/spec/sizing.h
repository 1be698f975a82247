// How much memory a spec takes, and in what chunks.
#pragma once

#include <cstdint>

#include "proto/ipc/layout.h"

namespace commd::daemon {

std::int64_t wanted_arena_bytes(const v1::BufferSpec& spec);

/// Each of the two slots among a layout's relay bytes.
std::int64_t epilogue_slot_bytes(const v1::BufferSpec& spec, std::int64_t granularity);

/// The layout for a valid `spec` that keeps as much of `current` as fits.
v1::Layout plan_layout(const v1::BufferSpec& spec, bool suspended, std::int64_t granularity,
                       const v1::Layout& current = {});

/// How many the daemon needs for a buffer.
std::int64_t count_descriptors(const v1::Layout& layout, int world_size);

/// The most that a region of `wanted_bytes` may have, after many small growths.
constexpr std::int64_t with_padding(std::int64_t wanted_bytes, std::int64_t granularity) {
  return wanted_bytes + wanted_bytes / 8 + granularity;
}

/// Whether going from `current` to `next` unmaps anything.
bool takes_memory(const v1::Layout& current, const v1::Layout& next);

/// Throws kInvalidArgument unless plan_layout() could have led to a returning worker's layout.
void validate_layout(const v1::Membership& membership, std::int64_t granularity);

}  // namespace commd::daemon
