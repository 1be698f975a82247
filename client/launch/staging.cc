#include "client/launch/staging.h"

#include <algorithm>

#include "kernels/all_reduce/operands.h"

namespace commd::client {
namespace {

std::int64_t staging_offset(const AllReduceOp& op, Staged staged, std::int64_t first_token) {
  const auto tensor = [&](int index) { return Staging::tensor_offset(index, op.tensor_bytes()); };
  switch (staged) {
    case Staged::kFirstTensor:
    case Staged::kFinalized:
      return tensor(0) + first_token * op.row_bytes();
    case Staged::kSecondTensor:
      return tensor(1);
    case Staged::kFirstWeight:
      return 0;
    case Staged::kSecondWeight:
      return Staging::kWeightBytes;
    case Staged::kFactor:
      return Staging::kFactorOffset;
    case Staged::kCodes:
      return tensor(2);
    case Staged::kScales:
      break;
  }
  return tensor(2) + round_up(op.tokens * op.quantiser.code_bytes(op.hidden), Staging::kAlignment);
}

/// A part's scales are spread through the caller's, so a failure poisons them all.
void stage_scales(Stager& stager, AllReduceOp& posted, std::int64_t offset) {
  Quantiser& quantiser = posted.quantiser;
  const quant::ScaleGrid grid = quantiser.grid(posted.hidden);
  stager.handoff.outputs.add({quantiser.scales, quantiser.scales, grid.bytes()});
  if (!stager.needs_staging(quantiser.scales, grid.bytes())) return;
  const auto rows = static_cast<int>(posted.tokens);
  std::byte* staged = stager.reserve(posted.tokens * grid.columns, offset);
  stager.handoff.scales = {staged, quantiser.scales, grid, quantiser.first_row, rows};
  quantiser.scales = staged;
  quantiser.layout = ScaleLayout::kLinear;
  quantiser.first_row = 0;
  quantiser.all_rows = rows;
}

void stage_experts(Stager& stager, AllReduceOp& posted) {
  const std::int64_t offset =
      staging_offset(posted, Staged::kFinalized, posted.input_range().first);
  std::byte* input = stager.reserve(posted.input_bytes(), offset);
  stager.handoff.finalizing = {posted.experts, posted.dtype,
                               static_cast<int>(posted.input_range().count),
                               static_cast<int>(posted.hidden), input};
  posted.experts = {.form = Experts::kFinalized};
  posted.input = input;
}

}  // namespace

Stager::Stager(const RankMemory& memory, const Capacity& capacity)
    : regions{std::span(memory.staging.base(), capacity.staging_bytes),
              std::span(memory.arena->mapping().base(), capacity.arena_bytes)} {}

bool Stager::needs_staging(const std::byte* operand, std::int64_t bytes) const {
  const auto offset =
      static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(operand) -
                                reinterpret_cast<std::uintptr_t>(regions.arena.data()));
  return operand != nullptr && bytes > 0 &&
         (offset < 0 || offset > std::ssize(regions.arena) - bytes);
}

std::byte* Stager::reserve(std::int64_t bytes, std::int64_t offset) {
  handoff.extent_bytes = std::max(handoff.extent_bytes, offset + bytes);
  return regions.staging.data() + offset;
}

std::byte* Stager::place(const std::byte* operand, std::int64_t bytes, std::int64_t offset) {
  return needs_staging(operand, bytes) ? reserve(bytes, offset) : const_cast<std::byte*>(operand);
}

std::byte* Stager::stage_in(const std::byte* operand, std::int64_t bytes, std::int64_t offset,
                            int row_bytes) {
  std::byte* placed = place(operand, bytes, offset);
  if (placed != operand) handoff.inputs.add({operand, placed, bytes, row_bytes});
  return placed;
}

std::byte* Stager::stage_out(std::byte* operand, std::int64_t bytes, std::int64_t offset,
                             int row_bytes, std::uint8_t poison) {
  std::byte* placed = place(operand, bytes, offset);
  if (operand != nullptr) handoff.outputs.add({placed, operand, bytes, row_bytes, poison});
  return placed;
}

Handoff plan_handoff(const RankMemory& memory, const Capacity& capacity, const AllReduceOp& part,
                     std::int64_t call_tokens) {
  Stager stager(memory, capacity);
  Handoff& handoff = stager.handoff;
  AllReduceOp posted = part;
  bool stages_experts = memory.relay && part.experts.replace_input();
  for_each_operand(posted, [&](auto*& data, const Operand& operand) {
    const std::int64_t bytes = operand.bytes();
    if (bytes == 0) return;
    const std::int64_t offset = staging_offset(part, operand.staged, operand.first_token);
    if (operand.staged == Staged::kFinalized) {
      stages_experts = stages_experts || stager.needs_staging(data, bytes);
    } else if (operand.staged == Staged::kScales) {
      stage_scales(stager, posted, offset);
    } else if (operand.is_written()) {
      data = stager.stage_out(const_cast<std::byte*>(data), bytes, offset);
    } else {
      data = stager.stage_in(data, bytes, offset);
    }
  });
  if (stages_experts) stage_experts(stager, posted);
  handoff.post = Post::encode(posted, call_tokens, stager.regions, memory.waits_on_stream);
  handoff.programmatic_launch = part.programmatic_launch;
  // They fit beside the daemon's default grid, which takes at most half of the GPU. NCCL's
  // blocks need whole SMs, and those of many buffers' waits could leave it none.
  if (part.sm_budget == 0 && !memory.relay)
    handoff.most_blocks = std::clamp(memory.share.sm_count / 4 / memory.share.ranks_per_gpu, 1, 16);
  handoff.input_bytes = part.input_bytes();
  return handoff;
}

std::int64_t rows_per_handoff(const Capacity& capacity, const AllReduceOp& op) {
  // Ranks may differ in their group size.
  Quantiser finest = op.quantiser;
  if (finest.format == NormQuantisation::kFp8Group) finest.group = 1;
  const std::int64_t narrow_bytes =
      finest.applies() ? finest.code_bytes(op.hidden) + finest.grid(op.hidden).columns : 0;
  return Staging::rows(capacity.staging_bytes, std::max<std::int64_t>(op.row_bytes(), 1),
                       narrow_bytes);
}

}  // namespace commd::client
