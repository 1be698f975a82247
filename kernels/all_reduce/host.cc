#include "kernels/all_reduce/host.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/all_reduce/host_rows.h"
#include "kernels/all_reduce/operands.h"
#include "kernels/core/host_collective.h"
#include "kernels/core/host_formats.h"

namespace commd::host {
namespace {

// Small enough to stay in L2 between the copy and the sum. A slot holds two, used in turn, since a
// rank can be one barrier ahead of a peer that still reads the other.
constexpr std::int64_t kChunkBytes = 256 * kKiB;
constexpr std::int64_t kWidestRowBytes = kMaxHidden * 4;

static_assert(Slot::kPayloadOffset + 2 * kChunkBytes + 2 * kWidestRowBytes <= kExtentBytes);

/// Room for some rows, at the same offset of every rank's slot.
struct Chunk {
  Collective& collective;
  const Group& group;
  const AllReduceOp& op;
  std::int64_t offset;

  [[nodiscard]] std::byte* row(int owner, std::int64_t index) const {
    return collective.payload(owner) + offset + index * op.row_bytes();
  }

  /// Past the two chunks, the slot is this rank's own.
  [[nodiscard]] std::byte* scratch(int which) const {
    return collective.payload(group.rank) + 2 * kChunkBytes + which * kWidestRowBytes;
  }

  /// Shows the peers this rank's input for `count` tokens from `first`, at row `index`.
  void show(std::int64_t first, std::int64_t count, std::int64_t index) const {
    const AllReduceOp part = op.rows(first, count);
    std::byte* place = row(group.rank, index);
    if (!op.experts.replace_input()) {
      std::memcpy(place, part.input, part.tensor_bytes());
    } else if (const auto bad = finalize_rows(part.experts, op.dtype, count, op.hidden, place)) {
      collective.refuse(FaultKind::kBadRow, only(group.rank), bad->token, bad->row);
    }
  }

  void sum(std::int64_t index, std::int64_t rows, std::byte* out) const {
    std::array<const std::byte*, kMaxRanks> sources{};
    for (int rank = 0; rank < group.world_size; ++rank) sources.at(rank) = row(rank, index);
    sum_elements(op.dtype, std::span(sources).first(group.world_size), rows * op.hidden, out);
  }

  void finish(std::int64_t token, const std::byte* values) const {
    if (op.has_residual()) return finish_row(op.rows(token, 1), values, scratch(0));
    std::memcpy(op.output + token * op.row_bytes(), values, op.row_bytes());
  }
};

// Each of these does `count` rows of a call from `first`.

void one_shot(const Chunk& chunk, std::int64_t first, std::int64_t count) {
  const AllReduceOp& op = chunk.op;
  chunk.show(first, count, 0);
  if (!chunk.collective.barrier()) return;
  if (!op.has_residual()) return chunk.sum(0, count, op.output + first * op.row_bytes());
  for (std::int64_t row = 0; row < count; ++row) {
    chunk.sum(row, 1, chunk.scratch(1));
    chunk.finish(first + row, chunk.scratch(1));
  }
}

void two_shot(const Chunk& chunk, std::int64_t first, std::int64_t count) {
  const auto first_row = [&](int owner) { return count * owner / chunk.group.world_size; };
  const int rank = chunk.group.rank;
  chunk.show(first, count, 0);
  if (!chunk.collective.barrier()) return;
  chunk.sum(first_row(rank), first_row(rank + 1) - first_row(rank),
            chunk.row(rank, first_row(rank)));
  if (!chunk.collective.barrier()) return;
  for (int owner = 0; owner < chunk.group.world_size; ++owner) {
    for (std::int64_t row = first_row(owner); row < first_row(owner + 1); ++row)
      chunk.finish(first + row, chunk.row(owner, row));
  }
}

/// Row i is token i / ranks of rank i % ranks, so that every rank has work in each chunk.
void exchange(const Chunk& chunk, std::int64_t first, std::int64_t count) {
  const AllReduceOp& op = chunk.op;
  const Split& split = op.split;
  const auto for_rows = [&](auto visit) {
    for (std::int64_t row = 0; row < count; ++row) {
      const auto owner = static_cast<int>((first + row) % split.world_size);
      const std::int64_t nth = (first + row) / split.world_size;
      if (nth < split.count(owner)) visit(row, owner, nth);
    }
  };
  for_rows([&](std::int64_t row, int owner, std::int64_t nth) {
    if (op.scatters() || owner == split.rank) chunk.show(split.first(owner) + nth, 1, row);
  });
  if (!chunk.collective.barrier()) return;
  for_rows([&](std::int64_t row, int owner, std::int64_t nth) {
    if (op.gathers()) return chunk.finish(split.first(owner) + nth, chunk.row(owner, row));
    if (owner == split.rank) chunk.sum(row, 1, op.output + nth * op.row_bytes());
  });
}

/// If any two ranks' counts differ, at least one rank stops here, and so no later barrier opens.
void compare_counts(Collective& collective, const AllReduceOp& op) {
  const Split& split = op.split;
  for (int peer = 0; collective.ok() && peer < split.world_size; ++peer) {
    const int owner = op.owner_between(split.rank, peer);
    collective.slot(peer).claims[split.rank].write(collective.operation(), split.first(owner),
                                                   split.count(owner));
  }
  collective.barrier();
  for (int peer = 0; collective.ok() && peer < split.world_size; ++peer) {
    const int owner = op.owner_between(peer, split.rank);
    int first = 0;
    int count = 0;
    if (!collective.slot(split.rank).claims[peer].read(collective.operation(), first, count) ||
        first != split.first(owner) || count != split.count(owner)) {
      collective.refuse(FaultKind::kOtherCounts, only(peer));
    }
  }
}

}  // namespace

bool run_all_reduce(const AllReduceOp& op, const Group& group) {
  [[maybe_unused]] const DefaultArithmetic arithmetic;
  const Algorithm algorithm = choose_algorithm(op, group.world_size);
  Collective collective(group, op.signature(algorithm, 0), op.input_bytes(), kExtentBytes);
  auto* run = algorithm == Algorithm::kOneShot ? one_shot : two_shot;
  std::int64_t rows = op.tokens;
  if (op.is_split()) {
    compare_counts(collective, op);
    run = exchange;
    rows = std::int64_t{op.split.most()} * group.world_size;
  } else if (rows == 0) {
    collective.barrier();
  }

  const std::int64_t chunk_rows = kChunkBytes / op.row_bytes();
  std::int64_t offset = 0;
  for (std::int64_t first = 0; collective.ok() && first < rows; first += chunk_rows) {
    run({collective, group, op, offset}, first, std::min(chunk_rows, rows - first));
    offset = kChunkBytes - offset;
  }
  if (!collective.ok()) poison_outputs(op);
  return collective.ok();
}

void poison_outputs(const AllReduceOp& op) {
  constexpr int kNanByte = 0xFF;
  for_each_operand(op, [](const std::byte* data, const Operand& operand) {
    if (operand.is_written() && data != nullptr)
      std::memset(const_cast<std::byte*>(data), kNanByte, operand.bytes());
  });
}

}  // namespace commd::host
