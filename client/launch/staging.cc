#include "client/launch/staging.h"

#include "kernels/all_reduce/operands.h"

namespace commd::client {
namespace {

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

void stage_experts(Stager& stager, AllReduceOp& posted, std::int64_t offset) {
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
  const auto tensor = [&](int index) { return Staging::tensor_offset(index, part.tensor_bytes()); };
  const std::int64_t input_offset = tensor(0) + part.input_range().first * part.row_bytes();
  const std::int64_t code_bytes = part.tokens * part.quantiser.code_bytes(part.hidden);

  AllReduceOp posted = part;
  bool stages_experts = memory.relay && part.experts.replace_input();
  for_each_operand(posted, [&](auto*& data, const Operand& operand) {
    const auto is = [&](const auto& field) {
      return static_cast<const void*>(&data) == static_cast<const void*>(&field);
    };
    const std::int64_t bytes = operand.bytes();
    if (bytes == 0) return;
    if (is(posted.input)) {
      data = stager.stage_in(data, bytes, input_offset);
    } else if (is(posted.residual)) {
      data = stager.stage_in(data, bytes, tensor(1));
    } else if (is(posted.norm.weight) || is(posted.post_norm.weight)) {
      data = stager.stage_in(data, bytes, is(posted.norm.weight) ? 0 : Staging::kWeightBytes);
    } else if (is(posted.quantiser.factor)) {
      data = stager.stage_in(data, bytes, Staging::kFactorOffset);
    } else if (is(posted.output)) {
      data =
          stager.stage_out(part.output, bytes, tensor(0) + operand.first_token * part.row_bytes());
    } else if (is(posted.residual_out)) {
      data = stager.stage_out(part.residual_out, bytes, tensor(1));
    } else if (is(posted.quantiser.codes)) {
      data = stager.stage_out(part.quantiser.codes, bytes, tensor(2));
    } else if (is(posted.quantiser.scales)) {
      stage_scales(stager, posted, tensor(2) + round_up(code_bytes, Staging::kAlignment));
    } else {
      stages_experts = stages_experts || stager.needs_staging(data, bytes);
    }
  });
  if (stages_experts) stage_experts(stager, posted, input_offset);
  handoff.post = Post::encode(posted, call_tokens, stager.regions, memory.waits_on_stream);
  handoff.programmatic_launch = part.programmatic_launch;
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
