#include "proto/ipc/mailbox.h"

#include <array>
#include <type_traits>
#include <utility>

#include "kernels/all_reduce/operands.h"
#include "kernels/base/fail.h"

namespace commd {
namespace {

// Every kind of call has its rows in this word, and whether it wants a wake.
constexpr int kRowsWord = 5;
constexpr int kWakeShift = 40;

// An MoE call has its sizes up to kRowsWord, then its planes' types, and then its operands.
constexpr int kTypesWord = kRowsWord + 1;
constexpr int kFirstOperand = kTypesWord + 1;
constexpr int kMoeWords = kFirstOperand + MoeOp::kOperands;

// An all-reduce has its plain operands, its fields as a stream of bits, and its other operands.
constexpr int kLateOperands = Post::kWords - kAllReduceOperands;
static_assert(kPlainOperands == kRowsWord && kMoeWords <= Post::kWords);

bool is_short(Signature call) {
  return call.kind() <= OpKind::kBarrier && !call.stages().finalize &&
         call.stages().quantisation == NormQuantisation::kNone;
}

int operand_word(int operand) { return operand + (operand < kPlainOperands ? 0 : kLateOperands); }

std::uint64_t encode_operand(const std::byte* operand, const OperandRegions& regions) {
  if (operand == nullptr) return Post::kAbsent;
  const auto from = [&](std::span<std::byte> region) {
    return reinterpret_cast<std::uintptr_t>(operand) -
           reinterpret_cast<std::uintptr_t>(region.data());
  };
  return from(regions.staging) < regions.staging.size() ? from(regions.staging)
                                                        : from(regions.arena) | Post::kInArena;
}

/// Offsets have 48 bits and sizes at most 50, so nothing here overflows.
std::byte* decode_operand(std::uint64_t word, std::int64_t bytes, const OperandRegions& regions) {
  if (word == Post::kAbsent) return nullptr;
  const bool in_arena = (word & Post::kInArena) != 0;
  const std::span<std::byte> region = in_arena ? regions.arena : regions.staging;
  const auto offset = static_cast<std::int64_t>(word & (Post::kInArena - 1));
  if (offset + bytes > std::ssize(region)) {
    fail_invalid("{} bytes at offset {} pass the end of {} at {}", bytes, offset,
                 in_arena ? "the arena" : "staging", region.size());
  }
  return region.data() + offset;
}

/// Calls `visit(field, word, shift, bits)` for each field of an MoE call that the signature lacks.
template <class Op, class Visit>
void for_each_size(Op& op, Visit visit) {
  constexpr int kHalf = Tagged::kPayloadBits / 2;
  int at = 0;
  for (auto* size :
       {&op.tokens, &op.max_tokens, &op.alignment, &op.placement_size, &op.side_bytes[0],
        &op.side_bytes[1], &op.side_bytes[2], &op.side_bytes[3], &op.side_bytes[4], &op.slots}) {
    visit(*size, at / 2, at % 2 * kHalf, kHalf);
    ++at;
  }
  static_assert(std::extent_v<decltype(MoeOp::side_bytes)> == 5);
  visit(op.rows, kRowsWord, 0, 31);
  visit(op.wide_ids, kRowsWord, 32, 1);
  visit(op.column_major_scales, kRowsWord, 33, 1);
  visit(op.balanced, kRowsWord, 34, 1);
  visit(op.layout, kRowsWord, 35, 2);
  visit(op.own_layout, kRowsWord, 37, 1);
  visit(op.counts_loads, kRowsWord, 38, 1);
  visit(op.plane_types, kTypesWord, 0, 8 * kMaxPlanes);
  static_assert(8 * kMaxPlanes <= Tagged::kPayloadBits);
}

/// Calls `visit(field, first_bit, bits)` for each field of an all-reduce that the signature lacks.
/// `counts` are those of its Split.
template <class Op, class Counts, class Visit>
constexpr int for_each_field(Op& op, Counts& counts, bool short_post, Visit visit) {
  int bit = kRowsWord * Tagged::kPayloadBits;
  const auto next = [&](int bits, auto&... fields) {
    (visit(fields, std::exchange(bit, bit + bits), bits), ...);
  };
  next(32, op.tokens);
  next(8, op.norm.weight_dtype);
  bit = kRowsWord * Tagged::kPayloadBits + kWakeShift + 1;
  next(32, op.norm.eps, op.weight_bias);
  if (short_post) return bit;
  next(1, op.norm.applies, op.post_norm.applies, op.scaled);
  next(2, op.experts.form, op.quantiser.layout);
  next(3, op.post_norm.weight_dtype, op.experts.weight_dtype);
  next(16, op.experts.top_k, op.quantiser.group);
  next(31, op.experts.rows, op.experts.first_token, op.quantiser.first_row, op.quantiser.all_rows);
  next(32, op.post_norm.eps, op.input_scale, op.residual_scale, op.experts.scale);
  for (auto& count : counts) next(24, count);
  return bit;
}

using Counts = std::array<int, kMaxRanks>;

constexpr bool fields_end_by(int word, bool short_post) {
  const AllReduceOp op;
  const Counts counts{};
  return for_each_field(op, counts, short_post, [](auto, int, int) {}) <=
         word * Tagged::kPayloadBits;
}
static_assert(fields_end_by(Post::kShortWords, true) &&
              fields_end_by(kPlainOperands + kLateOperands, false));

template <class Field>
void write_field(Post& post, Field field, int first_bit) {
  const int word = first_bit / Tagged::kPayloadBits;
  const int shift = first_bit % Tagged::kPayloadBits;
  std::uint64_t value = 0;
  if constexpr (std::is_same_v<Field, float>) {
    value = bits_of(field);
  } else {
    value = static_cast<std::uint64_t>(field);
  }
  post.words[word] |= Tagged::payload(value << shift);
  post.words[word + 1] |= value >> (Tagged::kPayloadBits - shift);
}

template <class Field>
void read_field(const Post& post, Field& field, int first_bit, int bits) {
  const int word = first_bit / Tagged::kPayloadBits;
  const int shift = first_bit % Tagged::kPayloadBits;
  const std::uint64_t value =
      (post.words[word] >> shift | post.words[word + 1] << (Tagged::kPayloadBits - shift)) &
      ((std::uint64_t{1} << bits) - 1);
  if constexpr (std::is_same_v<Field, float>) {
    field = float_of(value);
  } else {
    field = static_cast<Field>(value);
  }
}

}  // namespace

Post Post::encode(const MoeOp& op, const OperandRegions& regions, bool wants_wake) {
  Post post{op.signature(op.sm_budget)};
  for_each_size(op, [&](auto field, int word, int shift, int /*bits*/) {
    post.words[word] |= static_cast<std::uint64_t>(field) << shift;
  });
  post.words[kRowsWord] |= static_cast<std::uint64_t>(wants_wake) << kWakeShift;
  for (int operand = 0; operand < MoeOp::kOperands; ++operand)
    post.words[kFirstOperand + operand] = encode_operand(op.at[operand], regions);
  return post;
}

MoeOp Post::decode_moe(const OperandRegions& regions, int rank, int world_size) const {
  const Routing routing = signature.routing();
  MoeOp op{.kind = signature.kind(),
           .dtype = signature.dtype(),
           .quantisation = routing.quantisation,
           .weighting = routing.weighting,
           .sm_budget = static_cast<int>(signature.grid()),
           .rank = rank,
           .world_size = world_size,
           .experts = routing.experts,
           .top_k = routing.top_k,
           .hidden = static_cast<int>(signature.hidden())};
  for_each_size(op, [&]<class Field>(Field& field, int word, int shift, int bits) {
    field = static_cast<Field>(words[word] >> shift & ((std::uint64_t{1} << bits) - 1));
  });
  validate_sizes(op);
  for (int operand = 0; operand < MoeOp::kOperands; ++operand)
    op.at[operand] = decode_operand(words[kFirstOperand + operand], op.bytes(operand), regions);
  validate(op);
  return op;
}

Post Post::encode(const AllReduceOp& part, std::int64_t call_tokens, const OperandRegions& regions,
                  bool wants_wake) {
  Post post{Signature::make(part.kind, part.dtype, part.algorithm, call_tokens, part.hidden,
                            part.sm_budget)
                .with(part.stages())};
  Counts counts{};
  for (int owner = 0; owner < part.split.world_size; ++owner)
    counts.at(owner) = part.split.count(owner);
  for_each_field(part, counts, is_short(post.signature),
                 [&](auto field, int first_bit, int) { write_field(post, field, first_bit); });
  post.words[kRowsWord] |= static_cast<std::uint64_t>(wants_wake) << kWakeShift;
  int index = 0;
  for_each_operand(part, [&](const std::byte* data, const Operand& operand) {
    post.words[operand_word(index++)] = encode_operand(operand.count > 0 ? data : nullptr, regions);
  });
  return post;
}

AllReduceOp Post::decode(const OperandRegions& regions, int rank, int world_size) const {
  AllReduceOp op{.kind = signature.kind(),
                 .dtype = signature.dtype(),
                 .algorithm = signature.algorithm(),
                 .sm_budget = static_cast<int>(signature.grid()),
                 .hidden = signature.hidden(),
                 .norm = {.applies = signature.kind() == OpKind::kAllReduceRmsNorm},
                 .quantiser = {.format = signature.stages().quantisation}};
  Counts counts{};
  for_each_field(op, counts, is_short(signature), [&](auto& field, int first_bit, int bits) {
    read_field(*this, field, first_bit, bits);
  });
  if (op.is_split()) op.split = Split::of(rank, std::span(counts).first(world_size));
  validate_sizes(op);
  int index = 0;
  for_each_operand(op, [&](auto*& data, const Operand& operand) {
    const int word = operand_word(index++);
    if (operand.count > 0) data = decode_operand(words[word], operand.bytes(), regions);
  });
  validate(op);
  return op;
}

int Post::words_used() const {
  if (is_moe(signature.kind())) return kMoeWords;
  return is_short(signature) ? kShortWords : kWords;
}

bool Post::wants_wake() const { return (words[kRowsWord] >> kWakeShift & 1) != 0; }

void Mailbox::write(std::uint64_t operation, const Post& post) {
  for (int i = 0; i < post.words_used(); ++i)
    store_sys(words[i], Tagged::make(operation, post.words[i]));
  header.write(operation, post.signature);
}

bool Mailbox::read(std::uint64_t operation, Post& post) const {
  if (!header.read(operation, post.signature)) return false;
  for (int i = 0; i < post.words_used(); ++i) {
    const std::uint64_t word = load_sys(words[i]);
    if (Tagged::lead(word, operation) != 0) return false;
    post.words[i] = Tagged::payload(word);
  }
  return true;
}

void Mailbox::clear() {
  for (std::uint64_t& word : words) store_sys(word, std::uint64_t{0});
  header.write(0, {});
  store_sys(completed, 0U);
}

}  // namespace commd
