#include "kernels/relay/moe_room.h"

#include <utility>

#include "kernels/base/fail.h"
#include "kernels/core/names.h"

namespace commd::relay {

MoeRoom MoeRoom::of(Topology topology, std::int64_t max_tokens, std::int64_t row_bytes, int top_k) {
  constexpr std::int64_t kAlignment = 256;
  MoeRoom room{topology, max_tokens, max_tokens * top_k};
  room.box_bytes = round_up(
      room.parts_offset() + max_tokens * (row_bytes + kMoeSideBytes + kPacketBytes), kAlignment);
  const auto take = [&](std::int64_t count, std::int64_t each) {
    return std::exchange(room.bytes, round_up(room.bytes + count * each, kAlignment));
  };
  const int sources = topology.world_size();
  take(1, sizeof(Scratch));
  room.boxes = take(2 * topology.islands - 1, room.box_bytes);
  room.own_islands = take(max_tokens, 8);
  room.own_places = take(topology.islands * max_tokens, 4);
  room.part_places = take(topology.islands * max_tokens, 4);
  room.all_choices = take(sources * room.choices, sizeof(Term));
  room.choice_places = take(sources * room.choices, 4);
  room.token_places = take(sources * max_tokens, 8);
  return room;
}

void MoeRoom::require_fit(const MoeOp& op) const {
  if (lends_experts(op.kind) || op.balanced)
    fail_invalid("a buffer that NCCL relays has no balanced dispatch");
  // A lane sends back parts for any rank's tokens.
  const bool combines = op.kind == OpKind::kCombine;
  const std::int64_t tokens = combines ? op.max_tokens : op.tokens;
  const std::int64_t needed = (combines ? parts_offset() : table_bytes(tokens, op.top_k)) +
                              tokens * plan_records(op).record_bytes;
  if (tokens > max_tokens || tokens * op.top_k > choices || needed > box_bytes) {
    fail_invalid(
        "{} of {} tokens of top {} needs {} for each node, and the buffer has {} for {} choices; "
        "raise its hidden size, top_k or max_tokens",
        name_of(op.kind), tokens, op.top_k, human_bytes(needed), human_bytes(box_bytes), choices);
  }
}

}  // namespace commd::relay
