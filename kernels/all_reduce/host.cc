#include "kernels/all_reduce/host.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/all_reduce/host_rows.h"
#include "kernels/core/host_formats.h"
#include "kernels/core/host_round.h"

namespace commd::host {
namespace {

// Small enough to stay in L2 between the copy and the sum. A slot holds two, used in turn, since a
// rank can be one barrier ahead of a peer that still reads the other.
constexpr std::int64_t kChunkBytes = 256 * kKiB;

static_assert(Slot::kPayloadOffset + 2 * kChunkBytes + kMaxHidden * 4 <= kReachBytes);

/// Some rows of a call, which every rank has copied to the same offset of its slot.
struct Chunk {
  Round& round;
  const Group& group;
  AllReduceOp op;
  std::int64_t offset;

  [[nodiscard]] std::byte* row(int owner, std::int64_t index) const {
    return round.payload(owner) + offset + index * op.row_bytes();
  }

  void sum(std::int64_t first, std::int64_t rows, std::byte* out) const {
    std::array<const std::byte*, kMaxRanks> sources{};
    for (int rank = 0; rank < group.world_size; ++rank) sources.at(rank) = row(rank, first);
    sum_elements(op.dtype, std::span(sources).first(group.world_size), rows * op.hidden, out);
  }
};

void one_shot(const Chunk& chunk) {
  const AllReduceOp& op = chunk.op;
  if (!op.has_norm()) return chunk.sum(0, op.tokens, op.output);
  // Past the two chunks, the slot is this rank's own scratch space.
  std::byte* sum = chunk.round.payload(chunk.group.rank) + 2 * kChunkBytes;
  for (std::int64_t row = 0; row < op.tokens; ++row) {
    chunk.sum(row, 1, sum);
    normalise_row(op.rows(row, 1), sum);
  }
}

void two_shot(const Chunk& chunk) {
  const AllReduceOp& op = chunk.op;
  const auto first_row = [&](int owner) { return op.tokens * owner / chunk.group.world_size; };
  const int rank = chunk.group.rank;
  chunk.sum(first_row(rank), first_row(rank + 1) - first_row(rank),
            chunk.row(rank, first_row(rank)));
  if (!chunk.round.barrier()) return;
  for (int owner = 0; owner < chunk.group.world_size; ++owner) {
    for (std::int64_t row = first_row(owner); row < first_row(owner + 1); ++row) {
      if (op.has_norm()) {
        normalise_row(op.rows(row, 1), chunk.row(owner, row));
      } else {
        std::memcpy(op.rows(row, 1).output, chunk.row(owner, row), op.row_bytes());
      }
    }
  }
}

}  // namespace

bool run_all_reduce(const AllReduceOp& op, const Group& group) {
  [[maybe_unused]] const DefaultArithmetic arithmetic;
  const Algorithm algorithm = choose_algorithm(op, group.world_size);
  Round round(group, Signature::make(op.kind, op.dtype, algorithm, op.tokens, op.hidden, 0),
              op.tensor_bytes(), kReachBytes);
  if (op.tokens == 0) round.barrier();

  const std::int64_t chunk_rows = kChunkBytes / op.row_bytes();
  std::int64_t offset = 0;
  for (std::int64_t first = 0; round.ok() && first < op.tokens; first += chunk_rows) {
    const Chunk chunk{round, group, op.rows(first, std::min(chunk_rows, op.tokens - first)),
                      offset};
    std::memcpy(chunk.row(group.rank, 0), chunk.op.input, chunk.op.tensor_bytes());
    if (round.barrier()) (algorithm == Algorithm::kOneShot ? one_shot : two_shot)(chunk);
    offset = kChunkBytes - offset;
  }
  if (!round.ok()) poison_outputs(op);
  return round.ok();
}

void poison_outputs(const AllReduceOp& op) {
  constexpr int kNanByte = 0xFF;
  if (op.tokens == 0) return;
  std::memset(op.output, kNanByte, op.tensor_bytes());
  if (op.has_norm()) std::memset(op.residual_out, kNanByte, op.tensor_bytes());
}

}  // namespace commd::host
