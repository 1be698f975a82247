// How much memory a spec takes, and in what chunks.
#pragma once

#include <cstdint>

#include "proto/ipc/layout.h"

namespace commd::daemon {

/// Each growth adds a chunk, and each chunk is a file descriptor and a mapping in every process.
inline constexpr int kMaxChunks = 256;

std::int64_t wanted_arena_bytes(const v1::BufferSpec& spec);

/// Each of the two slots among a layout's relay bytes.
std::int64_t epilogue_slot_bytes(const v1::BufferSpec& spec, std::int64_t granularity);

/// The layout for a valid `spec` that keeps as much of `current` as fits.
v1::Layout plan_layout(const v1::BufferSpec& spec, bool suspended, std::int64_t granularity,
                       const v1::Layout& current = {});

/// Whether going from `current` to `next` unmaps anything.
bool takes_memory(const v1::Layout& current, const v1::Layout& next);

/// Throws kInvalidArgument unless plan_layout() could have led to a returning worker's layout.
void validate_layout(const v1::Membership& membership, std::int64_t granularity);

}  // namespace commd::daemon
