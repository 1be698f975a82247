// A worker's side of daemon launch: copy operands in, post, wait, and copy results out.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/cuda_launch.h"
#include "proto/ipc/shared_page.h"

namespace commd {

/// With no bytes, or with `from` the same as `to`, there is nothing to copy.
struct Transfer {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  std::int64_t bytes = 0;

  [[nodiscard]] COMMD_HOST_DEVICE bool needed() const { return bytes > 0 && from != to; }
};

struct Handoff {
  Post post;
  Transfer inputs[3];
  Transfer outputs[2];  ///< On failure each `to` is poisoned, staged or not.
  bool programmatic_launch = false;
  std::int64_t input_bytes = 0;
  std::int64_t reach_bytes = 0;  ///< How much of staging the transfers touch.
};

namespace gpu {

/// True if they can take Handoff::programmatic_launch, which needs sm_90.
bool load_handoff_kernels();

/// Enqueues `handoff` on the current context. `page` is the device's address of the shared page,
/// and `group` needs no slots.
void launch_handoff(const Handoff& handoff, const Group& group, SharedPage* page, Stream stream);

}  // namespace gpu
}  // namespace commd
