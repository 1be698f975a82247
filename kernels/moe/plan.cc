#include "kernels/moe/plan.h"

#include <algorithm>

#include "kernels/base/fail.h"
#include "kernels/core/names.h"

namespace commd {
namespace {

constexpr std::int64_t kRowsAlignment = 256;
constexpr std::int64_t kRingBytes = GpuShare{}.ring_bytes;
/// What a block stages in a wave: enough to hide a flag's trip, and little enough to stay in L2.
constexpr int kWaveBytes = 24 * kKiB;
constexpr int kHostWaveBytes = 512 * kKiB;
constexpr int kDefaultMostBlocks = 32;
/// Up to so many pieces from all ranks together, copying them costs less than a fence.
constexpr int kFewPieces = 384;
/// Where a scale depends on all of a rank's tokens, each block that pushes reads them all.
constexpr int kMostScannedBytes = 256 * kKiB;
constexpr std::int64_t kMarkedWordsPerTask = 4096;

/// A block fills an SM.
int wanted_blocks(int sm_budget, const GpuShare& share) {
  const int own_sms = (share.sm_count - share.reserved_sms) / share.ranks_per_gpu;
  const int wanted = sm_budget > 0 ? sm_budget : std::min(own_sms / 2, kDefaultMostBlocks);
  return std::clamp(std::min(wanted, own_sms), 1, kMaxMoeBlocks);
}

void lay_out_record(const MoeOp& op, MoePlan& plan) {
  constexpr std::uint32_t kPrime = 16777619;
  for (int plane = 0; plane < kMaxPlanes; ++plane) {
    plan.wire_bytes[plane] = op.wire_bytes(plane);
    plan.output_bytes[plane] = op.output_bytes(plane);
    plan.plane_starts[plane + 1] =
        plan.plane_starts[plane] + round_up(plan.wire_bytes[plane], kPacketBytes);
    const auto type = static_cast<std::uint8_t>(op.plane_types >> (8 * plane));
    plan.offer.planes = (plan.offer.planes ^ plan.wire_bytes[plane]) * kPrime;
    plan.offer.planes = (plan.offer.planes ^ type) * kPrime;
  }
  plan.record_bytes = plan.plane_starts[kMaxPlanes];
}

/// -1 unless the operand lies in the rank's arena, on a packet.
std::int64_t offset_in_arena(const MoeOp& op, int operand, const PeerArenas& arenas) {
  const std::int64_t bytes = op.bytes(operand);
  return bytes == 0 ? 0 : arenas.offset_of(op.rank, op.at[operand], bytes);
}

/// The offset of a combine's input if peers that pull can read it where it is, or else -1.
std::int64_t arena_offset(const MoeOp& op, const PeerArenas& arenas) {
  if (op.kind != OpKind::kCombine || op.is_expanded() || op.weighting != Weighting::kNone)
    return -1;
  if (op.rows == 0) return 0;
  return op.input_bytes(0) % kPacketBytes == 0 ? offset_in_arena(op, MoeOp::kInput, arenas) : -1;
}

/// Puts in `notice` where peers find a dispatch's outputs or a combine's input. False if they
/// cannot use those where they are.
bool offer_arena(const MoeOp& op, bool may_be_stored_into, const PeerArenas& arenas,
                 Notice& notice) {
  const bool combines = op.kind == OpKind::kCombine;
  if (combines ? op.input_bytes(0) % kPacketBytes != 0
               : !may_be_stored_into || quant::is_by_expert(op.quantisation))
    return false;
  for (int plane = 0; plane < (combines ? 1 : kMaxPlanes); ++plane) {
    const int operand = (combines ? MoeOp::kInput : MoeOp::kOutput) + plane;
    const std::int64_t offset = offset_in_arena(op, operand, arenas);
    const auto end = ceil_div<std::int64_t>(offset + op.bytes(operand), kPacketBytes);
    if (offset < 0 || end > UINT32_MAX) return false;
    notice.words[Notice::kOffsets + plane].low = offset / kPacketBytes;
    std::uint32_t& reach = notice.words[Notice::kReach].low;
    reach = std::max<std::uint32_t>(reach, end);
  }
  return true;
}

/// The most that mark_unused() may write.
std::int64_t marked_words(const MoeOp& op) {
  std::int64_t bytes = 0;
  for (const int operand : {MoeOp::kOutIds, MoeOp::kOutWeights, MoeOp::kSources})
    bytes += op.poisoned_bytes(operand);
  return bytes / 4;
}

PushPlan plan_push(const MoeOp& op, const MoePlan& plan, const Group& group,
                   const PeerArenas& arenas, bool split) {
  PushPlan push{.first_speaker = plan.blocks.value - 1,
                .inbox_pieces = kInboxPieces / op.world_size,
                .larger = Divisor::of(plan.ranges.each + 1),
                .smaller = Divisor::of(plan.ranges.each)};
  if (!op.moves_tokens()) return push;
  push.scale_lanes = ceil_div(quant::scale_bytes(op.quantisation, kPieceBytes / 2), 4);
  int side_words = 0;
  for (int plane = 1; plane < kMaxPlanes; ++plane) {
    side_words += ceil_div(op.input_bytes(plane), 4);
    if (op.input_bytes(plane) > 0) push.last_plane = plane;
  }
  const bool combines = op.kind == OpKind::kCombine;
  const int pieces = std::max(ceil_div(plan.input_bytes, kPieceBytes),
                              combines ? 0 : ceil_div(side_words, 32 - push.scale_lanes));
  push.pieces = Divisor::of(pieces);
  push.sweeps = Divisor::of(ceil_div(plan.input_bytes, kSweepBytes));
  push.warp_sweeps = ceil_div(op.tokens * push.sweeps.value, plan.blocks.value * kDataWarps);
  push.marking_tasks = static_cast<int>(
      std::min<std::int64_t>(ceil_div(marked_words(op), kMarkedWordsPerTask), plan.blocks.value));
  push.notice.words[Notice::kShape].low = plan.offer.planes;
  push.notice.words[Notice::kStamp].high = op.layout == Layout::kGrouped ? 0 : Ways::kUngrouped;
  push.notice.set_row_layout(op.row_layout());

  // Each word of a message has a thread of its own, and one more erases an old choice.
  int most =
      std::min(kMaxPushChoices, plan.blocks.value * kMoeWarps * 32 - Notice::kWords - 1) / op.top_k;
  if (!combines) {
    if (op.experts > SentChoice::kMaxExperts || op.sizing != Sizing::kGiven) return push;
    const int words = (kBitmapWords - kMaxRanks) / (op.world_size + op.experts) - 1;
    most = std::min(most, words * 32 / op.world_size);
    push.most_tokens = std::min(most, op.max_tokens);
    const int used = 1 + ceil_div(push.most_tokens * op.world_size, 32);
    push.bitmap_words = round_up(used * (op.world_size + op.experts), 4);
    if (op.needs_tensor_largest()) most = std::min(most, kMostScannedBytes / plan.input_bytes);
  }
  push.inbox_tokens = std::min(most, push.inbox_pieces / pieces);
  push.few_tokens = std::min(push.inbox_tokens, kFewPieces / op.world_size / pieces);
  // An elastic buffer goes on after a mask, while the masked rank may still be storing. And between
  // the halves of a call, no kernel is there to take the offer back if the buffer fails.
  if (offer_arena(op, !group.elastic && !split, arenas, push.notice)) push.direct_tokens = most;
  push.own_ways = push.ways(op.tokens);
  if (push.own_ways == 0) return push;
  push.notice.words[Notice::kTokens].high = op.tokens;
  if (!combines || op.weighting == Weighting::kGiven) push.choices = op.tokens * op.top_k;
  push.first_speaker =
      plan.blocks.value - ceil_div(Notice::kWords + push.choices + 1, kMoeWarps * 32);
  push.items = op.tokens * (combines ? push.sweeps.value : pieces);
  return push;
}

/// Ranks compare the weights' size and place as they would the widths of planes.
void find_weights(const MoeOp& op, const PeerArenas& arenas, MoePlan& plan) {
  plan.weights_offset = offset_in_arena(op, MoeOp::kInput, arenas);
  if (plan.weights_offset < 0) fail_invalid("the expert weights are not in the buffer's arena");
  constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;
  plan.offer.planes = static_cast<std::uint32_t>(plan.weights_offset * kOdd >> 32) + op.rows;
}

}  // namespace

MoePlan plan_records(const MoeOp& op) {
  const ExpertRanges ranges = op.ranges();
  MoePlan plan{.columns = 1 + ranges.most(),
               .counts_stride = kMaxMoeBlocks * (kMaxCounts / op.world_size),
               .input_bytes = op.input_bytes(0),
               .ranges = ranges,
               .first_expert = ranges.first(op.rank),
               .local_experts = ranges.count(op.rank),
               .run_rows = op.run_rows(),
               .seal = op.seal(),
               .handle = op.handle_layout(),
               .ids = op.expert_ids()};
  lay_out_record(op, plan);
  return plan;
}

MoePlan make_plan(const MoeOp& op, const Group& group, const GpuShare& share,
                  const PeerArenas& arenas, bool split) {
  split &= op.sizing == Sizing::kGiven;  // The caller is waiting for the counts.
  MoePlan plan = plan_records(op);
  if (op.kind == OpKind::kPrefetch) find_weights(op, arenas, plan);
  plan.offer.planes += static_cast<std::uint32_t>(share.ring_bytes);  // Ranks must agree on it.
  for (int operand = MoeOp::kOutput; operand < MoeOp::kOperands; ++operand)
    plan.poisoned_bytes[operand - MoeOp::kOutput] = op.poisoned_bytes(operand);

  // A combine stages each rank's tokens apart. A dispatch stages its own once, for all.
  const bool combines = op.kind == OpKind::kCombine;
  const int regions = combines ? op.world_size : 1;
  const int token_bytes = regions * std::max(plan.record_bytes, kPacketBytes);
  const bool on_host = share.sm_count == 0;
  const int most_wave_tokens = std::min(kMaxWaveTokens, kMaxWaveChoices / op.top_k) / op.world_size;
  const auto host_wave_bytes =
      static_cast<int>(std::min<std::int64_t>(kHostWaveBytes, share.ring_bytes / kRingTurns));
  const int wave_tokens = on_host ? std::max(host_wave_bytes / token_bytes, 1)
                                  : std::clamp(kWaveBytes / token_bytes, 1, most_wave_tokens);
  const std::int64_t wave_bytes = std::int64_t{wave_tokens} * token_bytes;
  const auto blocks = static_cast<int>(std::clamp<std::int64_t>(
      share.ring_bytes / (kRingTurns * wave_bytes), 1,
      std::min(wanted_blocks(op.sm_budget, share),
               op.kind == OpKind::kBalance ? kBalanceBlocks : kMaxMoeBlocks)));
  plan.blocks = Divisor::of(blocks);
  plan.wave_tokens = Divisor::of(wave_tokens);
  plan.in_place_wave_tokens = Divisor::of(most_wave_tokens);
  plan.top_k = Divisor::of(op.top_k);
  plan.ranks = Divisor::of(op.world_size);
  plan.stage_pieces = Divisor::of(ceil_div(plan.input_bytes, kPieceBytes));
  // A lane that sums parts has a packet of each in flight.
  plan.pull_pieces =
      Divisor::of(ceil_div(plan.wire_bytes[0], combines ? kSweepBytes : kPieceBytes));
  if (!on_host) plan.push = plan_push(op, plan, group, arenas, split);

  const std::int64_t choices = std::int64_t{op.tokens} * op.top_k;
  plan.table_stride = combines ? round_up(op.max_tokens * 4, kPacketBytes) : 0;
  plan.offer.tokens = op.tokens;
  plan.offer.table_offset =
      kMoeTablesOffset + (combines ? round_up<std::int64_t>(choices * 4, kPacketBytes) : 0);
  plan.extent_bytes =
      round_up(plan.offer.table_offset + (combines ? regions * plan.table_stride : choices * 8),
               kRowsAlignment);

  if (const std::int64_t offset = arena_offset(op, arenas); offset >= 0) {
    plan.offer.arena_rows = op.rows;
    plan.offer.rows_offset = offset;
    plan.first_waves = Progress::kAll;
  } else {
    const int tokens = combines ? op.max_tokens : op.tokens;
    const std::int64_t room = group.slot_bytes - plan.extent_bytes;
    plan.ring_waves = kRingTurns;
    if (split) {
      const std::int64_t fitting = std::int64_t{tokens} * token_bytes <= room
                                       ? ceil_div(tokens, wave_tokens)
                                       : room / (blocks * wave_bytes);
      plan.ring_waves = static_cast<int>(std::max<std::int64_t>(fitting, kRingTurns));
    }
    plan.first_waves =
        split || (!combines && plan.is_short(tokens)) ? plan.ring_waves : kLeadWaves - 1;
    plan.offer.ring_tokens = plan.ring_waves * wave_tokens;
    plan.offer.rows_offset = plan.extent_bytes;
    const std::int64_t region_bytes =
        Chunk::places(tokens, blocks, plan.offer.ring_tokens) * plan.record_bytes;
    plan.rows_stride = combines ? region_bytes : 0;
    plan.extent_bytes += regions * region_bytes;
  }
  if (plan.extent_bytes > group.slot_bytes) {
    fail_invalid(
        "{} of {} tokens of {} bytes needs {} of a slot that has {}; raise the buffer's hidden "
        "size or max_tokens",
        name_of(op.kind), op.tokens, plan.record_bytes, human_bytes(plan.extent_bytes),
        human_bytes(group.slot_bytes));
  }
  return plan;
}

std::int64_t ring_bytes_within(std::int64_t slot_bytes) {
  return std::min(kRingBytes, (slot_bytes - kMoeTablesOffset) * 2 / 3);
}

std::int64_t moe_slot_bytes(Role role, int world_size, std::int64_t max_tokens,
                            std::int64_t row_bytes, int top_k) {
  const std::int64_t table_bytes = max_tokens * 4 * (top_k + std::max(top_k, world_size)) + kKiB;
  const std::int64_t call_bytes = world_size * max_tokens * (row_bytes + kMoeSideBytes);
  // Prefill needs only the rings. Decode is split by hooks, which gain most if the whole call fits.
  const std::int64_t rows_bytes =
      role == Role::kPrefill ? std::min(call_bytes, kRingBytes) : call_bytes;
  return std::min(kMoeTablesOffset + table_bytes + rows_bytes, kMaxMoeSlotBytes);
}

}  // namespace commd
