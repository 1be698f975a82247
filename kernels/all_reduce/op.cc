#include "kernels/all_reduce/op.h"

#include <algorithm>
#include <numeric>

#include "kernels/core/group.h"

namespace commd {
namespace {

// Two-shot sends fewer bytes but makes a second trip, in which NVLink carries about this much.
constexpr std::int64_t kBytesPerTrip = 512 * kKiB;

template <class Byte>
void advance(Byte*& data, std::int64_t bytes) {
  if (data != nullptr) data += bytes;
}

void skip_tokens(Experts& experts, std::int64_t tokens, std::int64_t row_bytes) {
  const std::int64_t choices = experts.first_choice(tokens);
  if (experts.form == Experts::kDense) advance(experts.data, tokens * row_bytes);
  advance(experts.row_map, choices * element_bytes(DType::kInt32));
  advance(experts.weights, choices * element_bytes(experts.weight_dtype));
  advance(experts.shared, tokens * row_bytes);
  experts.first_token += static_cast<int>(tokens);
}

}  // namespace

Split Split::of(int rank, std::span<const int> counts) {
  Split split{rank, static_cast<int>(counts.size())};
  std::partial_sum(counts.begin(), counts.end(), split.ends);
  return split;
}

int Split::most() const {
  int most = 0;
  for (int owner = 0; owner < world_size; ++owner) most = std::max(most, count(owner));
  return most;
}

AllReduceOp AllReduceOp::rows(std::int64_t first, std::int64_t count) const {
  const auto skipped = [&](Range range) {
    return std::clamp<std::int64_t>(first - range.first, 0, range.count);
  };
  AllReduceOp part = *this;
  part.tokens = count;
  advance(part.input, skipped(input_range()) * row_bytes());
  advance(part.residual, first * row_bytes());
  advance(part.output, skipped(output_range()) * row_bytes());
  advance(part.residual_out, first * row_bytes());
  skip_tokens(part.experts, skipped(input_range()), row_bytes());
  advance(part.quantiser.codes, first * quantiser.code_bytes(hidden));
  part.quantiser.first_row += static_cast<int>(first);
  for (int owner = 0; owner < split.world_size; ++owner) {
    part.split.ends[owner] =
        static_cast<int>(std::clamp<std::int64_t>(split.ends[owner] - first, 0, count));
  }
  return part;
}

Signature AllReduceOp::signature(Algorithm chosen, std::uint32_t grid) const {
  return Signature::make(kind, dtype, chosen, tokens, hidden, grid).with(stages());
}

Algorithm choose_algorithm(const AllReduceOp& op, int world_size) {
  if (op.is_split()) return Algorithm::kOneShot;
  if (op.algorithm != Algorithm::kAuto) return op.algorithm;
  const std::int64_t one_shot_bytes = op.tensor_bytes() * (world_size - 1);
  const std::int64_t two_shot_bytes = 2 * one_shot_bytes / world_size;
  return one_shot_bytes - two_shot_bytes <= kBytesPerTrip ? Algorithm::kOneShot
                                                          : Algorithm::kTwoShot;
}

std::int64_t all_reduce_slot_bytes(std::int64_t tensor_bytes, int world_size) {
  // Two ranks receive each row once. More receive it twice: in pieces, then summed.
  const std::int64_t received_bytes = tensor_bytes * std::min(world_size - 1, 2);
  return std::min(Slot::kPayloadOffset + std::max(received_bytes, kMiB), Slot::kMaxBytes);
}

}  // namespace commd
