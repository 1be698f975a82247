#include "client/memory/capacity.h"

#include "proto/ipc/layout.h"

namespace commd::client {

Capacity Capacity::of(const v1::Membership& membership) {
  const v1::Layout& layout = membership.layout();
  const v1::BufferSpec& spec = membership.spec();
  return {shape_of(spec),
          size_bytes(layout.slot()),
          size_bytes(layout.staging()),
          size_bytes(layout.arena()),
          membership.suspended(),
          membership.generation(),
          membership.joint_changes(),
          spec.has_arena_bytes() ? spec.arena_bytes() : size_bytes(layout.arena())};
}

}  // namespace commd::client
