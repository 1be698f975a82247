// How a buffer that NCCL relays is laid out, as the daemon and its workers both work it out.
#pragma once

#include "kernels/relay/moe_room.h"
#include "proto/convert.h"

namespace commd {

inline relay::Topology topology_of(const v1::BufferSpec& spec) {
  const int lanes = spec.no_peer_access() ? 1 : spec.world_size();
  return {count_ranks(spec) / lanes, lanes};
}

inline relay::MoeRoom room_of(relay::Topology topology, const Shape& shape) {
  return relay::MoeRoom::of(topology, shape.max_tokens, shape.row_bytes(), shape.top_k);
}

}  // namespace commd
