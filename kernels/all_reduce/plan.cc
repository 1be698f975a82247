#include "kernels/all_reduce/plan.h"

#include <algorithm>

namespace commd::gpu {
namespace {

constexpr int kWarp = 32;

/// Every block of every rank must be resident at once, or they would wait for each other forever.
int max_blocks(int threads, int sm_budget, const GpuShare& share) {
  const int threads_per_sm = sm_budget == 0 ? kThreadsPerSm / 2 : kThreadsPerSm;
  const int per_sm = std::min(threads_per_sm / threads, 4);
  int blocks = (share.sm_count - share.reserved_sms) * per_sm / share.ranks_per_gpu;
  if (sm_budget > 0 && sm_budget < share.sm_count) blocks = std::min(blocks, sm_budget);
  return std::clamp(blocks, 1, kMaxBlocks);
}

/// A plain sum has no use for row boundaries, and short rows leave a block's threads idle.
void choose_rows(Plan& plan, const AllReduceOp& op, const GpuShare& share) {
  constexpr std::int64_t kFullRowBytes = std::int64_t{2} * kMaxBlockThreads * kPacketBytes;
  const int enough_rows = share.sm_count / share.ranks_per_gpu;
  std::int64_t fold = 1;
  while (!op.has_norm() && op.tokens % (2 * fold) == 0 && op.tokens / (2 * fold) >= enough_rows &&
         2 * fold * op.row_bytes() <= kFullRowBytes) {
    fold *= 2;
  }
  plan.rows = static_cast<int>(op.tokens / fold);
  plan.row_elements = static_cast<int>(op.hidden * fold);
  plan.inverse_row_elements = 1.0F / static_cast<float>(plan.row_elements);
  plan.row_packets = ceil_div(static_cast<int>(op.row_bytes() * fold), kPacketBytes);
}

void lay_out_slot(Plan& plan, Algorithm algorithm, const Group& group) {
  const int world_size = group.world_size;
  const bool one_shot = algorithm == Algorithm::kOneShot;
  plan.algorithm = algorithm;
  plan.piece_packets =
      round_up(ceil_div(plan.row_packets, one_shot ? 1 : world_size), kLinePackets);
  plan.piece_reciprocal =
      static_cast<std::uint32_t>(ceil_div<std::int64_t>(std::int64_t{1} << 32, plan.piece_packets));
  // A piece from each peer and, for two-shot, the summed row after them.
  plan.slot_row_packets = plan.piece_packets * (one_shot ? world_size - 1 : 2 * world_size - 1);
  const auto slot_packets = static_cast<int>(group.payload_bytes() / kPacketBytes);
  plan.lap_rows = slot_packets / std::max(plan.slot_row_packets, 1);
}

/// Gives every row blocks of its own, if they are all resident at once.
bool try_one_tile(Plan& plan, int packets, int parts, int sm_budget, const GpuShare& share) {
  const int threads = round_up(ceil_div(plan.row_packets, packets * parts), kWarp);
  if (plan.rows == 0 || plan.rows > plan.lap_rows || threads > kMaxBlockThreads) return false;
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

/// One SM is slow to move a wide row to and from many peers. Sharing the row between blocks divides
/// that time, for one more trip to L2 if there is a norm.
int parts_worth_having(const Plan& plan, int world_size) {
  constexpr int kSentPacketsPerBlock = 64 * kKiB / kPacketBytes;
  const bool fits_one_block = plan.row_packets <= (world_size <= 2 ? 2 : 1) * kMaxBlockThreads;
  if (plan.algorithm != Algorithm::kOneShot || plan.row_packets > Slot::kMaxSplitPartials * kWarp)
    return 1;
  return std::max(ceil_div(plan.row_packets * (world_size - 1), kSentPacketsPerBlock),
                  fits_one_block ? 1 : ceil_div(plan.row_packets, kMaxBlockThreads));
}

void plan_laps(Plan& plan, int sm_budget, const GpuShare& share) {
  const int wanted = ceil_div(plan.row_packets, lap_tile_packets(plan.algorithm));
  plan.threads = round_up(ceil_div(wanted, ceil_div(wanted, kMaxBlockThreads)), kWarp);
  plan.parts = 1;
  plan.part_packets = plan.row_packets;
  const int blocks = max_blocks(plan.threads, sm_budget, share);
  plan.block_rows = plan.row_step = std::max(std::min({plan.rows, blocks, plan.lap_rows}), 1);
}

}  // namespace

Plan make_plan(const AllReduceOp& op, const Group& group, const GpuShare& share) {
  Plan plan{};
  choose_rows(plan, op, share);
  lay_out_slot(plan, choose_algorithm(op, group.world_size), group);
  if (plan.lap_rows == 0) lay_out_slot(plan, Algorithm::kTwoShot, group);
  const auto one_tile = [&](int packets, int parts) {
    return try_one_tile(plan, packets, parts, op.sm_budget, share);
  };
  if (!one_tile(1, parts_worth_having(plan, group.world_size)) && !one_tile(1, 1) &&
      !one_tile(2, 1)) {
    plan_laps(plan, op.sm_budget, share);
  }
  plan.lap_rows = plan.rows <= plan.lap_rows ? std::max(plan.rows, 1)
                                             : plan.lap_rows - plan.lap_rows % plan.row_step;
  return plan;
}

std::int64_t reach_bytes(const Plan& plan) {
  return Slot::kPayloadOffset + std::int64_t{plan.lap_rows} * plan.slot_row_packets * kPacketBytes;
}

/// Slots are whole units, so of two plans with one grid and other laps, one reaches a later unit.
std::uint32_t grid_code(const Plan& plan) {
  constexpr std::int64_t kUnitBytes = 2 * kMiB;
  constexpr int kUnitsShift = 16;
  static_assert(Slot::kMaxBytes / kUnitBytes < 1 << 4);
  const auto units = static_cast<std::uint32_t>(ceil_div(reach_bytes(plan), kUnitBytes));
  return units << kUnitsShift | (plan.parts * 2 * kMaxBlocks + plan.row_step);
}

}  // namespace commd::gpu
