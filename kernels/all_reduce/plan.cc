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

/// With few rows, latency is the time that one SM takes to move a row to and from every peer.
/// Sharing the row between blocks divides that, for one more trip to L2 if there is a norm.
bool split_rows(Plan& plan, const AllReduceOp& op, const Group& group, const GpuShare& share) {
  constexpr int kWorthSplittingPackets = 1536;
  const int warps = ceil_div(plan.row_packets, kWarp);
  if (plan.algorithm != Algorithm::kOneShot || plan.rows == 0 || plan.rows > plan.lap_rows ||
      warps > Slot::kMaxSplitPartials ||
      plan.row_packets * group.world_size < kWorthSplittingPackets) {
    return false;
  }
  for (int threads = 128; threads <= kMaxBlockThreads; threads += kWarp) {
    const int parts = ceil_div(plan.row_packets, threads);
    const int limit = std::min(max_blocks(threads, op.sm_budget, share), Slot::kMaxSplitBlocks);
    if (parts == 1 || plan.rows > limit / parts) continue;
    plan.parts = parts;
    plan.part_packets = plan.threads = threads;
    plan.packets_per_thread = 1;
    plan.row_step = plan.rows;
    return true;
  }
  return false;
}

void keep_rows_whole(Plan& plan, const AllReduceOp& op, const GpuShare& share) {
  plan.parts = 1;
  plan.part_packets = plan.row_packets;
  for (plan.packets_per_thread = 1;; ++plan.packets_per_thread) {
    const int wanted = ceil_div(plan.row_packets, plan.packets_per_thread);
    plan.threads = round_up(ceil_div(wanted, ceil_div(wanted, kMaxBlockThreads)), kWarp);
    const int limit = max_blocks(plan.threads, op.sm_budget, share);
    plan.row_step = std::max(std::min({plan.rows, limit, plan.lap_rows}), 1);
    const bool all_at_once = wanted <= kMaxBlockThreads && plan.rows <= limit;
    if (all_at_once || wanted <= kWarp || plan.packets_per_thread == 2) return;
  }
}

}  // namespace

Plan make_plan(const AllReduceOp& op, const Group& group, const GpuShare& share) {
  Plan plan{};
  choose_rows(plan, op, share);
  lay_out_slot(plan, choose_algorithm(op, group.world_size), group);
  if (plan.lap_rows == 0) lay_out_slot(plan, Algorithm::kTwoShot, group);
  if (!split_rows(plan, op, group, share)) keep_rows_whole(plan, op, share);
  plan.lap_rows -= plan.lap_rows % plan.row_step;
  return plan;
}

}  // namespace commd::gpu
