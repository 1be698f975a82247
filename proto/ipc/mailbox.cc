#include "proto/ipc/mailbox.h"

#include <array>
#include <type_traits>
#include <utility>

#include "kernels/all_reduce/operands.h"
#include "kernels/base/fail.h"
#include "kernels/moe/operands.h"

namespace commd {
namespace {

// A post's scalars are a stream of bits, which steps over the one that asks for a wake.
constexpr int kWakeWord = 5;
constexpr int kWakeShift = 40;
constexpr int kWakeBit = kWakeWord * Tagged::kPayloadBits + kWakeShift;

// An MoE call has its scalars, and then its operands.
constexpr int kFirstOperand = 7;
constexpr int kMoeWords = kFirstOperand + MoeOp::kOperands;
static_assert(kMoeWords <= Post::kWords);

// An all-reduce has its plain operands, its scalars, and then its other operands.
constexpr int kLateOperands = Post::kWords - kAllReduceOperands;

bool is_short(Signature call) {
  const bool is_plain = call.kind() == OpKind::kAllReduce || call.kind() == OpKind::kBarrier ||
                        call.kind() == OpKind::kAllReduceRmsNorm;
  return is_plain && !call.stages().finalize &&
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

/// A visitor of field lists, which calls `visit(field, first_bit, bits)` and moves `bit` on.
template <class Visit>
constexpr auto place_fields(int& bit, Visit visit) {
  return [&bit, visit](int bits, auto&... fields) {
    const auto next = [&] {
      if (bit <= kWakeBit && kWakeBit < bit + bits) bit = kWakeBit + 1;
      return std::exchange(bit, bit + bits);
    };
    (visit(fields, next(), bits), ...);
  };
}

// These two return the bit after the last field.

template <class Op, class Visit>
constexpr int place_moe(Op& op, Visit visit) {
  int bit = 0;
  for_each_moe_field(op, place_fields(bit, visit));
  return bit;
}

/// `counts` are those of its Split.
template <class Op, class Counts, class Visit>
constexpr int place_all_reduce(Op& op, Counts& counts, bool short_post, Visit visit) {
  int bit = kPlainOperands * Tagged::kPayloadBits;
  const auto place = place_fields(bit, visit);
  for_each_field(op, short_post, place);
  if (!short_post) {
    for (auto& count : counts) place(24, count);
  }
  return bit;
}

using Counts = std::array<int, kMaxRanks>;

constexpr bool fields_fit() {
  const AllReduceOp op;
  const MoeOp moe;
  const Counts counts{};
  const auto skip = [](auto, int, int) {};
  return place_all_reduce(op, counts, true, skip) <= Post::kShortWords * Tagged::kPayloadBits &&
         place_all_reduce(op, counts, false, skip) <=
             (kPlainOperands + kLateOperands) * Tagged::kPayloadBits &&
         place_moe(moe, skip) <= kFirstOperand * Tagged::kPayloadBits;
}
static_assert(fields_fit(), "A post fills a warp and cannot grow, so narrow another field.");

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
  place_moe(op, [&](auto field, int first_bit, int) { write_field(post, field, first_bit); });
  write_field(post, wants_wake, kWakeBit);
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
  place_moe(
      op, [&](auto& field, int first_bit, int bits) { read_field(*this, field, first_bit, bits); });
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
  place_all_reduce(part, counts, is_short(post.signature),
                   [&](auto field, int first_bit, int) { write_field(post, field, first_bit); });
  write_field(post, wants_wake, kWakeBit);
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
  place_all_reduce(op, counts, is_short(signature), [&](auto& field, int first_bit, int bits) {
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

bool Post::wants_wake() const { return (words[kWakeWord] >> kWakeShift & 1) != 0; }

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
