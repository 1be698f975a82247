// Whatever a worker writes in its mailbox, the daemon's operands lie inside that worker's memory.
#include <array>
#include <cstdlib>
#include <cstring>

#include "commd/error.h"
#include "kernels/all_reduce/operands.h"
#include "kernels/all_reduce/plan.h"
#include "kernels/moe/plan.h"
#include "proto/ipc/mailbox.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace commd;
  alignas(256) static std::array<std::byte, 4096> staging;
  alignas(256) static std::array<std::byte, 65536> arena;
  Mailbox mailbox{};
  std::memcpy(&mailbox, data, std::min(size, sizeof mailbox));
  Post post{};
  if (!mailbox.read(0, post)) return 0;
  try {
    const auto require_inside = [&](const std::byte* operand, std::int64_t bytes) {
      const auto within = [&](std::span<const std::byte> region) {
        return operand >= region.data() && bytes <= region.data() + region.size() - operand;
      };
      if (bytes > 0 && !within(staging) && !within(arena)) std::abort();
    };
    if (is_moe(post.signature.kind())) {
      const MoeOp op = post.decode_moe({staging, arena}, 1, 3);
      for (int operand = 0; operand < MoeOp::kOperands; ++operand) {
        if (op.bytes(operand) < 0) std::abort();
        if (op.at[operand] != nullptr) require_inside(op.at[operand], op.bytes(operand));
      }
      const MoePlan plan = make_plan(op, {.slot_bytes = 6 * kMiB}, {132}, {}, false);
      if (plan.extent_bytes < kMoeTablesOffset || plan.wave_tokens.value < 1) std::abort();
      return 0;
    }
    const AllReduceOp op = post.decode({staging, arena}, 1, 3);
    if (op.hidden < 1 || op.hidden > kMaxHidden || op.tokens < 0) std::abort();
    for_each_operand(op, [&](const std::byte* data, const Operand& operand) {
      if (operand.count < 0) std::abort();
      if (data != nullptr || !operand.is_optional()) require_inside(data, operand.bytes());
    });
    const Group group{.slot_bytes = 2 * kMiB, .rank = 1, .world_size = 3};
    if (gpu::extent_bytes(gpu::make_plan(op, group, {132})) > group.slot_bytes) std::abort();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): refusing is right
  }
  return 0;
}
