#include "kernels/all_reduce/plan.h"

#include <algorithm>
#include <bit>

namespace commd::gpu {
namespace {

constexpr int kWarp = 32;

/// Every block of every rank must be resident at once, or they would wait for each other forever. A
/// default grid leaves half of each SM to a second operation, or half of the SMs if its blocks are
/// too large for that.
int resident_blocks(int threads, int sm_budget, const GpuShare& share) {
  const int sms = share.sm_count - share.reserved_sms;
  const int per_sm = std::min(kThreadsPerSm / threads, 8);
  int blocks = sms * per_sm;
  if (sm_budget == 0) blocks = per_sm == 1 ? sms / 2 : sms * (per_sm / 2);
  blocks /= share.ranks_per_gpu;
  if (sm_budget > 0 && sm_budget < share.sm_count) blocks = std::min(blocks, sm_budget);
  return std::clamp(blocks, 1, kMaxBlocks);
}

/// Blocks spread over the SMs however small they are, and a matmul needs whole ones, often a
/// cluster of them. So the ranks that wait for a late one on the same GPU together take at most
/// half of the SMs by default. Some GPC then has half of its own free, which is room for a cluster.
int max_blocks(int threads, int sm_budget, const GpuShare& share) {
  const int resident = resident_blocks(threads, sm_budget, share);
  if (sm_budget > 0 || !share.waits_for_late_ranks || share.ranks_per_gpu == 1) return resident;
  return std::clamp(share.sm_count / 2 / (share.ranks_per_gpu - 1), 1, resident);
}

std::uint32_t reciprocal_of(int divisor) {
  return static_cast<std::uint32_t>(ceil_div<std::int64_t>(std::int64_t{1} << 32, divisor));
}

void set_rows(Plan& plan, std::int64_t rows, std::int64_t elements, DType dtype) {
  plan.rows = static_cast<int>(rows);
  plan.row_elements = static_cast<int>(elements);
  plan.inverse_row_elements = 1.0F / static_cast<float>(elements);
  plan.row_packets = ceil_div(static_cast<int>(elements * element_bytes(dtype)), kPacketBytes);
}

bool has_odd_groups(const AllReduceOp& op) {
  const auto bytes = static_cast<std::uint64_t>(op.quantiser.group * element_bytes(op.dtype));
  return op.quantiser.has_groups() &&
         (!std::has_single_bit(bytes) || bytes < kPacketBytes || bytes > kWarp * kPacketBytes);
}

/// How many totals a row needs, each of which its threads must meet for.
int totals_per_row(const AllReduceOp& op) {
  return static_cast<int>(op.post_norm.applies) + static_cast<int>(op.norm.applies) +
         static_cast<int>(op.quantiser.format == NormQuantisation::kFp8Token);
}

/// A plain sum has no use for row boundaries, and short rows leave a block's threads idle.
void choose_rows(Plan& plan, const AllReduceOp& op, const GpuShare& share) {
  constexpr std::int64_t kFullRowBytes = std::int64_t{2} * kMaxBlockThreads * kPacketBytes;
  const int enough_rows = share.sm_count / share.ranks_per_gpu;
  std::int64_t fold = 1;
  while (!op.has_residual() && op.tokens % (2 * fold) == 0 &&
         op.tokens / (2 * fold) >= enough_rows && 2 * fold * op.row_bytes() <= kFullRowBytes) {
    fold *= 2;
  }
  set_rows(plan, op.tokens / fold, op.hidden * fold, op.dtype);
}

void lay_out_slot(Plan& plan, const AllReduceOp& op, Algorithm algorithm, const Group& group) {
  const int world_size = group.world_size;
  const bool one_shot = algorithm == Algorithm::kOneShot;
  plan.algorithm = algorithm;
  plan.piece_packets =
      round_up(ceil_div(plan.row_packets, one_shot ? 1 : world_size), kLinePackets);
  plan.piece_reciprocal = reciprocal_of(plan.piece_packets);
  // A piece from each peer and, for two-shot, the summed row after them.
  int pieces = one_shot ? world_size - 1 : 2 * world_size - 1;
  if (op.experts.form != Experts::kNone) ++pieces;
  if (op.kind == OpKind::kAllGatherSandwich) pieces = 1;
  plan.slot_row_packets = plan.piece_packets * pieces;
  const auto slot_packets = static_cast<int>(group.payload_bytes() / kPacketBytes);
  plan.slot_rows = slot_packets / std::max(plan.slot_row_packets, 1);
}

/// Gives every row blocks of its own, if they are all resident at once.
bool try_one_tile(Plan& plan, int packets, int parts, int sm_budget, const GpuShare& share) {
  const int threads = round_up(ceil_div(plan.row_packets, packets * parts), kWarp);
  if (plan.rows == 0 || plan.rows > plan.slot_rows || threads > kMaxBlockThreads ||
      packets > most_tile_packets(plan.algorithm))
    return false;
  const int blocks = max_blocks(threads, sm_budget, share);
  plan.block_rows = plan.rows + 1;
  if (plan.block_rows > (parts > 1 ? std::min(blocks, Slot::kMaxSplitBlocks) : blocks) / parts)
    return false;
  plan.only_tile_packets = packets;
  plan.threads = threads;
  plan.parts = parts;
  plan.part_packets = packets * threads;
  plan.row_step = plan.rows;
  return true;
}

/// Two packets a thread are a little faster for few rows, but then a thread polls one peer at a
/// time, and finalizes one packet at a time.
int preferred_packets(const AllReduceOp& op, int world_size) {
  return world_size <= 2 && op.experts.form == Experts::kNone ? 2 : 1;
}

/// Clusters pack less tightly than blocks do, and must all be resident beside a second operation.
bool fits_clusters(const Plan& plan, const GpuShare& share) {
  constexpr int kMostClusterBlocks = 8;
  return plan.parts <= kMostClusterBlocks &&
         4 * plan.block_rows * plan.parts <= 3 * resident_blocks(plan.threads, 0, share);
}

/// One SM is slow to move a row to and from many peers. Sharing the row between blocks divides that
/// time, for one more exchange if there is a norm. It pays while there are few rows.
bool try_split(Plan& plan, const AllReduceOp& op, int world_size, const GpuShare& share) {
  constexpr int kFewBlocks = 16;
  const int totals = totals_per_row(op);
  int most_unsplit = totals > 0 ? 2 * kMaxBlockThreads / std::max(world_size - 1, 1) : 0;
  if (world_size <= 2) most_unsplit = preferred_packets(op, world_size) * kMaxBlockThreads;
  if (plan.algorithm == Algorithm::kTwoShot) most_unsplit = kMaxBlockThreads;
  const int partials = ceil_div(plan.row_packets, kWarp) * std::max(totals, 1);
  if (plan.row_packets <= most_unsplit || partials > Slot::kMaxSplitPartials || plan.odd_groups)
    return false;
  for (const int threads : {128, 256, kMaxBlockThreads}) {
    const int parts = ceil_div(plan.row_packets, threads);
    const bool pays = plan.rows <= kFewBlocks / parts || (threads == kMaxBlockThreads && parts > 1);
    if (!pays || !try_one_tile(plan, 1, parts, op.sm_budget, share)) continue;
    plan.fits_clusters = totals > 0 && fits_clusters(plan, share);
    return true;
  }
  return false;
}

bool try_whole_rows(Plan& plan, int preferred, int sm_budget, const GpuShare& share) {
  return try_one_tile(plan, preferred, 1, sm_budget, share) ||
         try_one_tile(plan, 3 - preferred, 1, sm_budget, share);
}

void plan_stream(Plan& plan, int sm_budget, int tile_packets, const GpuShare& share) {
  constexpr int kMaxSummingThreads = 256;
  constexpr int kStepPackets = kStreamTilePackets * kMaxBlockThreads;
  const int wanted = ceil_div(plan.row_packets, tile_packets);
  plan.threads = round_up(ceil_div(wanted, ceil_div(wanted, kMaxBlockThreads)), kWarp);
  plan.summing_threads = plan.algorithm == Algorithm::kTwoShot
                             ? std::min(round_up(plan.piece_packets, kWarp), kMaxSummingThreads)
                             : 0;
  plan.helper_threads = plan.summing_threads + kWarp;
  plan.parts = 1;
  plan.part_packets = plan.row_packets;
  const int team_threads = plan.threads + plan.helper_threads;
  const int rings = plan.rows <= plan.slot_rows ? plan.rows : plan.slot_rows / kRingTurns;

  // A step costs a barrier and a fence, so where blocks are few, short rows share them.
  const bool has_few_blocks = sm_budget > 0 || share.ranks_per_gpu > 1;
  const int teams = std::min(kStepPackets / plan.row_packets, kThreadsPerSm / team_threads);
  if (plan.algorithm == Algorithm::kTwoShot && has_few_blocks && teams > 1 && !plan.odd_groups &&
      rings >= teams && plan.rows > max_blocks(teams * team_threads, sm_budget, share)) {
    plan.teams = teams;
  }
  const int fitting =
      plan.rows <= plan.slot_rows ? ceil_div(rings, plan.teams) : rings / plan.teams;
  plan.block_rows = std::clamp(fitting, 1, max_blocks(plan.teams * team_threads, sm_budget, share));
  plan.row_step = plan.block_rows * plan.teams;
  plan.fixed_channels = plan.block_rows;
}

/// Where ranks share a GPU, a default grid is too small for a long call. So it gets spare blocks
/// for the rest of the GPU, which work only if they find every rank running.
void plan_streamed_sum(Plan& plan, const AllReduceOp& op, const GpuShare& share) {
  // What those must save each block, in packets: to make up for their late start, and to be worth
  // a meeting, without which a rank that comes late leaves them idle.
  constexpr int kLeastSaved = 768;
  constexpr int kLeastSavedToMeet = 32768;
  Plan whole = plan;
  plan_stream(plan, op.sm_budget, kStreamTilePackets, share);
  if (op.sm_budget > 0 || share.ranks_per_gpu == 1) return;
  plan_stream(whole, share.sm_count, kStreamTilePackets, share);
  const std::int64_t saved =
      std::int64_t{ceil_div(plan.rows, plan.row_step) - ceil_div(plan.rows, whole.row_step)} *
      plan.row_packets * plan.teams;
  if (saved < kLeastSaved) return;
  plan = whole;
  plan.fixed_channels = std::min(
      plan.block_rows, max_blocks(plan.teams * (plan.threads + plan.helper_threads), 0, share));
  plan.meets_first = share.waits_for_late_ranks && saved >= kLeastSavedToMeet;
}

void plan_sum(Plan& plan, const AllReduceOp& op, const Group& group, const GpuShare& share) {
  choose_rows(plan, op, share);
  lay_out_slot(plan, op, choose_algorithm(op, group.world_size), group);
  if (plan.slot_rows < std::clamp(plan.rows, 1, kRingTurns))
    lay_out_slot(plan, op, Algorithm::kTwoShot, group);
  constexpr int kManyRows = 64;
  const int packets = plan.rows < kManyRows ? preferred_packets(op, group.world_size) : 1;
  if (!try_split(plan, op, group.world_size, share) &&
      !try_whole_rows(plan, packets, op.sm_budget, share)) {
    plan_streamed_sum(plan, op, share);
  }
}

/// With a norm, row i is token i / ranks of rank i % ranks, so that all ranks send at once.
/// Without, it is stretch i of every rank's tokens, and two blocks fill an SM.
void plan_exchange(Plan& plan, const AllReduceOp& op, const Group& group, const GpuShare& share) {
  constexpr std::int64_t kStretchBytes = std::int64_t{kMaxBlockThreads - kWarp} * kPacketBytes;
  const std::int64_t most = op.split.most();
  if (op.has_residual()) {
    set_rows(plan, most * group.world_size, op.hidden, op.dtype);
  } else {
    set_rows(plan, ceil_div(most * op.row_bytes(), kStretchBytes),
             kStretchBytes / element_bytes(op.dtype), op.dtype);
  }
  lay_out_slot(plan, op, Algorithm::kOneShot, group);
  plan_stream(plan, op.sm_budget, op.has_residual() ? kStreamTilePackets : 1, share);
}

}  // namespace

Plan make_plan(const AllReduceOp& op, const Group& group, const GpuShare& share) {
  Plan plan{.teams = 1, .odd_groups = has_odd_groups(op), .has_one_peer = group.world_size == 2};
  (op.is_split() ? plan_exchange : plan_sum)(plan, op, group, share);
  plan.slot_rows = std::clamp(plan.rows, 1, kRingTurns * plan.row_step);
  return plan;
}

std::optional<InPlacePlan> plan_in_place(const AllReduceOp& op, const Plan& plan, int world_size) {
  // Below this, six more crossings would cost more over NVLink than the slots' traffic does.
  constexpr std::int64_t kLeastBytes = 4 * kMiB;
  constexpr int kMostRoundTurns = 8;
  if (op.tensor_bytes() < kLeastBytes || op.is_split() || plan.only_tile_packets > 0 ||
      world_size == 1)
    return std::nullopt;
  const int segment = round_up(ceil_div(plan.row_packets, world_size), kLinePackets);
  return InPlacePlan{segment, reciprocal_of(segment),
                     std::min(kMostRoundTurns, plan.slot_row_packets / segment)};
}

bool is_ragged(const AllReduceOp& op, const Plan& plan) {
  auto bits = static_cast<std::uintptr_t>(plan.row_elements * element_bytes(op.dtype));
  for (const std::byte* operand : std::initializer_list<const std::byte*>{
           op.input, op.residual, op.norm.weight, op.output, op.residual_out, op.post_norm.weight,
           op.experts.data, op.experts.shared}) {
    bits |= reinterpret_cast<std::uintptr_t>(operand);
  }
  // A packet has half as many bytes of codes.
  bits |= 2 * reinterpret_cast<std::uintptr_t>(op.quantiser.codes);
  return bits % kPacketBytes != 0;
}

std::int64_t extent_bytes(const Plan& plan) {
  return Slot::kPayloadOffset + std::int64_t{plan.slot_rows} * plan.slot_row_packets * kPacketBytes;
}

std::uint32_t grid_code(const Plan& plan) {
  const int parts = plan.meets_first ? 0 : plan.parts;
  return (plan.teams * 2 * kWarp + parts) * 2 * kMaxBlocks + plan.row_step / plan.teams;
}

}  // namespace commd::gpu
