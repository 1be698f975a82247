#include "tests/unit/moe_step.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "kernels/moe/operands.h"
#include "kernels/moe/retry.h"

namespace commd::testing {
namespace {

constexpr std::uint8_t kOverwritten = 0x3C;

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

bool is_all(const Bytes& bytes, std::uint8_t value) {
  return std::ranges::all_of(bytes, [&](std::byte each) { return each == std::byte{value}; });
}

}  // namespace

MoeStep::MoeStep(Rig& rig, const StepSpec& spec)
    : rig_(rig), spec_(spec), random_(spec.seed), ranks_(rig.world_size()) {
  for (int number = 0; Rank& rank : ranks_) {
    make_dispatch(rank, number++);
    make_combine(rank);
  }
}

void MoeStep::make_dispatch(Rank& rank, int number) {
  MoeOp& op = rank.dispatch;
  op = {
      .layout = spec_.layout,
      .quantisation = spec_.quantisation,
      .weighting = Weighting::kGiven,
      .column_major_scales = spec_.column_major_scales,
      .shrinks = spec_.shrinks,
      .sm_budget = 2,
      .rank = number,
      .world_size = rig_.world_size(),
      .experts = spec_.experts,
      .top_k = spec_.top_k,
      .tokens = spec_.tokens.at(number),
      .max_tokens = std::ranges::max(spec_.tokens) + 1 + number,  // Ranks need not agree on these.
      .hidden = spec_.hidden,
      .alignment = spec_.alignment * (1 + number % 2),
      .side_bytes = {0, spec_.extra_bytes}};
  if (spec_.column_major_scales && spec_.quantisation == Quantisation::kNone) op.side_bytes[0] = 24;
  op.rows = static_cast<int>(worst_case_rows(op));
  if (number == 0 && spec_.rows_of_first > 0) op.rows = spec_.rows_of_first;

  std::vector<std::int32_t> ids(op.bytes(MoeOp::kIds) / 4);
  for (std::int32_t& id : ids) id = static_cast<int>(random_() % (op.experts + 1)) - 1;
  place(rank, op, MoeOp::kIds, bytes_of(ids));
  place(rank, op, MoeOp::kWeights, random_values(DType::kFloat32, op.bytes(MoeOp::kWeights)));
  if (quant::is_by_expert(op.quantisation))
    place(rank, op, MoeOp::kFactors, random_values(DType::kFloat32, op.bytes(MoeOp::kFactors)));
  for (int operand = MoeOp::kInput; operand < MoeOp::kOutput; ++operand) {
    Bytes values = random_values(op.dtype, op.bytes(operand));
    // These look like words that have not arrived.
    if (values.size() >= 12 && op.quantisation == Quantisation::kNone)
      std::fill_n(values.begin() + static_cast<int>(random_() % (values.size() - 11)), 12,
                  std::byte{0xFF});
    place(rank, op, operand, values);
  }
  for (int operand = MoeOp::kOutput; operand < MoeOp::kOperands; ++operand)
    place(rank, op, operand);
}

void MoeStep::make_combine(Rank& rank) {
  MoeOp& op = rank.combine = rank.dispatch;
  op.kind = OpKind::kCombine;
  op.dtype = spec_.combined;
  op.quantisation = Quantisation::kNone;
  op.weighting = spec_.weighting;
  op.column_major_scales = false;
  std::ranges::fill(op.side_bytes, 0);
  std::ranges::fill(op.at, nullptr);
  op.at[MoeOp::kOldHandle] = rank.dispatch.at[MoeOp::kHandle];

  rank.results = random_values(op.dtype, op.bytes(MoeOp::kInput));
  const Bytes negative_zero = encode(op.dtype, {-0.0});
  for (auto row = rank.results.begin(); row != rank.results.end(); row += op.input_bytes(0)) {
    std::ranges::copy(negative_zero, row);
    if (spec_.shrinks) {
      std::memmove(&*row, rank.results.data(), op.input_bytes(0));
    } else if (random_() % 8 == 0) {
      std::fill_n(row + 4, 4, std::byte{0xFF});
    }
  }
  place(rank, op, MoeOp::kInput);
  place(rank, op, MoeOp::kOutput);
  if (spec_.has_bias)
    place(rank, op, MoeOp::kInput + 1, random_values(op.dtype, op.bytes(MoeOp::kOutput)));
  if (op.weighting != Weighting::kGiven) return;
  place(rank, op, MoeOp::kWeights, random_values(DType::kFloat32, op.bytes(MoeOp::kWeights)));
  Bytes ids = read(rank.dispatch, MoeOp::kIds);
  for (auto id = ids.begin(); id != ids.end(); id += 4) {
    if (random_() % 4 == 0) std::fill_n(id, 4, std::byte{0xFF});  // It is left out.
  }
  place(rank, op, MoeOp::kIds, ids);
}

void MoeStep::place(Rank& rank, MoeOp& op, int operand, const Bytes& bytes) {
  const std::int64_t size = op.bytes(operand);
  if (size == 0) return;
  const bool has_rows = op.kind == OpKind::kCombine
                            ? operand == MoeOp::kInput
                            : operand >= MoeOp::kOutput && operand < MoeOp::kOutIds;
  if (has_rows && includes(spec_.in_arena, op.rank)) {
    rank.arena_bytes += 256 * (1 + op.rank);
    op.at[operand] = rig_.arenas().bases[op.rank] + rank.arena_bytes;
    rank.arena_bytes += round_up<std::int64_t>(size, 256);
    if (rank.arena_bytes > rig_.arenas().bytes) throw std::length_error("the arena is too small");
    return;
  }
  op.at[operand] = memory_.emplace_back(allocate(rig_.place(), size)).get();
  copy(rig_.place(), op.at[operand], bytes.data(), bytes.size());
}

Bytes MoeStep::random_values(DType dtype, std::int64_t bytes) {
  const std::int64_t count = ceil_div<std::int64_t>(bytes, element_bytes(dtype));
  // A short cycle of them, since these are slow to make.
  const Bytes some =
      encode(dtype, random_numbers(dtype, std::min<std::int64_t>(count, 4099), random_()));
  Bytes values(bytes);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = some[i % some.size()];
  return values;
}

Bytes MoeStep::read(const MoeOp& op, int operand) const {
  Bytes bytes(operand == MoeOp::kHandle ? op.poisoned_bytes(operand) : op.bytes(operand));
  copy(rig_.place(), bytes.data(), op.at[operand], bytes.size());
  return bytes;
}

void MoeStep::enqueue(const MoeOp& op) {
  const bool is_hooked = includes(spec_.hooked, op.rank);
  if (is_hooked) rig_.enqueue(op.rank, op, Half::kSend);
  rig_.enqueue(op.rank, op, is_hooked ? Half::kReceive : Half::kWhole);
  if (!op.shrinks) return;
  rig_.enqueue(op.rank, barrier_after(op));
  rig_.enqueue(op.rank, retry_of(op));
}

void MoeStep::enqueue_counted(Rank& rank) {
  MoeOp first = rank.dispatch;
  first.sizing = Sizing::kCounting;
  first.rows = 0;
  first.max_tokens = 4000;
  std::fill(first.at + MoeOp::kOutput, first.at + MoeOp::kOperands, nullptr);
  place(rank, first, MoeOp::kHandle);
  rig_.enqueue(first.rank, first, Half::kSend);
  rig_.then(first.rank, [=, this, &rank] { rank.early_counts = read(first, MoeOp::kHandle); });
  MoeOp second = rank.dispatch;
  second.sizing = Sizing::kCounted;
  rig_.enqueue(second.rank, second, Half::kReceive);
}

void MoeStep::enqueue_dispatch(int rank) {
  Rank& own = ranks_.at(rank);
  const auto overwrite = [this, &op = own.dispatch] {
    for (int operand = MoeOp::kOutput; operand < MoeOp::kOutIds; ++operand) {
      if (op.at[operand] != nullptr)
        fill(rig_.place(), op.at[operand], kOverwritten, op.bytes(operand));
    }
  };
  rig_.then(rank, overwrite);
  const bool counts = includes(spec_.counted, rank) && rig_.place() != Place::kHost;
  counts ? enqueue_counted(own) : enqueue(own.dispatch);
  rig_.then(rank, [this, &own, overwrite] {
    for (int operand = MoeOp::kOutput; operand < MoeOp::kOperands; ++operand)
      own.received.push_back(read(own.dispatch, operand));
    // No two stamps are alike.
    std::fill_n(own.received.back().begin(), sizeof HandleHead::stamp, std::byte{});
    overwrite();
  });
}

void MoeStep::enqueue_combine(int rank) {
  Rank& own = ranks_.at(rank);
  std::byte* input = own.combine.at[MoeOp::kInput];
  rig_.then(rank,
            [=, this, &own] { copy(rig_.place(), input, own.results.data(), own.results.size()); });
  enqueue(own.combine);
  rig_.then(rank, [=, this, &own] {
    if (input != nullptr) fill(rig_.place(), input, kOverwritten, own.results.size());
    own.sums = decode(own.combine.dtype, read(own.combine, MoeOp::kOutput));
  });
}

void MoeStep::enqueue_on(RankSet ranks) {
  for (int rank = 0; rank < rig_.world_size(); ++rank) {
    if (!includes(ranks, rank)) continue;
    enqueue_dispatch(rank);
    enqueue_combine(rank);
  }
}

::testing::AssertionResult MoeStep::matches(const MoeStep& other, int rank) const {
  const Rank& own = ranks_.at(rank);
  for (int operand = MoeOp::kOutput; operand < MoeOp::kOperands; ++operand) {
    const Bytes& got = own.received.at(operand - MoeOp::kOutput);
    const auto [at, _] =
        std::ranges::mismatch(got, other.ranks_.at(rank).received.at(operand - MoeOp::kOutput));
    if (at != got.end()) {
      return ::testing::AssertionFailure()
             << describe_operand(own.dispatch, operand).name << " of rank " << rank
             << " differs at byte " << at - got.begin();
    }
  }
  const auto counts = [](const Bytes& handle) {
    return std::span(handle).subspan(offsetof(HandleHead, rows));
  };
  if (!own.early_counts.empty() &&
      !std::ranges::equal(counts(own.early_counts), counts(own.received.back())))
    return ::testing::AssertionFailure() << "the early counts of rank " << rank << " differ";
  return identical(own.sums, other.sums(rank)) << " in the sums of rank " << rank;
}

bool MoeStep::is_dispatch_poisoned(int rank) const {
  const std::vector<Bytes>& received = ranks_.at(rank).received;
  HandleHead head{};
  std::memcpy(&head, received.back().data(), sizeof head);
  return head.rows == 0 && std::all_of(received.begin(), received.end() - 1,
                                       [](const Bytes& bytes) { return is_all(bytes, 0xFF); });
}

bool MoeStep::are_rows_untouched(int rank) const {
  return is_all(read(dispatch(rank), MoeOp::kOutput), kOverwritten);
}

}  // namespace commd::testing
