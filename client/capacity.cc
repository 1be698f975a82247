#include "client/capacity.h"

#include "proto/ipc/layout.h"

namespace commd::client {

Capacity Capacity::of(const v1::Membership& membership) {
  const v1::Layout& layout = membership.layout();
  return {shape_of(membership.spec()), size_bytes(layout.slot()), size_bytes(layout.staging()),
          size_bytes(layout.arena()),  membership.suspended(),    membership.generation()};
}

}  // namespace commd::client
