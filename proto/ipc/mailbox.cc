#include "proto/ipc/mailbox.h"

#include <bit>

#include "kernels/core/fail.h"

namespace commd {
namespace {

constexpr std::uint64_t kAbsent = (std::uint64_t{1} << Tagged::kPayloadBits) - 1;
constexpr std::uint64_t kInArena = std::uint64_t{1} << (Tagged::kPayloadBits - 1);
constexpr int kWeightDTypeShift = 32;
constexpr int kWakeShift = 40;

constexpr int kFirstOperand = Post::kRows + 1;

std::uint64_t encode_operand(const std::byte* operand, const OperandRegions& regions) {
  if (operand == nullptr) return kAbsent;
  const auto from = [&](std::span<std::byte> region) {
    return reinterpret_cast<std::uintptr_t>(operand) -
           reinterpret_cast<std::uintptr_t>(region.data());
  };
  return from(regions.staging) < regions.staging.size() ? from(regions.staging)
                                                        : from(regions.arena) | kInArena;
}

/// Offsets have 48 bits and sizes at most 50, so nothing here overflows.
std::byte* decode_operand(std::uint64_t word, std::int64_t bytes, const OperandRegions& regions) {
  if (word == kAbsent) return nullptr;
  const bool in_arena = (word & kInArena) != 0;
  const std::span<std::byte> region = in_arena ? regions.arena : regions.staging;
  const auto offset = static_cast<std::int64_t>(word & (kInArena - 1));
  if (offset + bytes > std::ssize(region)) {
    fail(ErrorCode::kInvalidArgument, "{} bytes at offset {} pass the end of {} at {}", bytes,
         offset, in_arena ? "the arena" : "staging", region.size());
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
        &op.side_bytes[1], &op.side_bytes[2], &op.side_bytes[3], &op.side_bytes[4]}) {
    visit(*size, at / 2, at % 2 * kHalf, kHalf);
    ++at;
  }
  static_assert(std::extent_v<decltype(MoeOp::side_bytes)> == 5);
  visit(op.rows, Post::kRows, 0, 31);
  visit(op.wide_ids, Post::kRows, 32, 1);
  visit(op.column_major_scales, Post::kRows, 33, 1);
}

}  // namespace

Post Post::encode(const MoeOp& op, const OperandRegions& regions, bool wants_wake) {
  Post post{op.signature(op.sm_budget)};
  for_each_size(op, [&](std::uint64_t field, int word, int shift, int /*bits*/) {
    post.words[word] |= field << shift;
  });
  post.words[kRows] |= static_cast<std::uint64_t>(wants_wake) << kWakeShift;
  for (int operand = 0; operand < MoeOp::kOperands; ++operand)
    post.words[kFirstOperand + operand] = encode_operand(op.at[operand], regions);
  return post;
}

MoeOp Post::decode_moe(const OperandRegions& regions, int rank, int world_size) const {
  const Routing routing = signature.routing();
  MoeOp op{.kind = signature.kind(),
           .dtype = signature.dtype(),
           .layout = routing.layout,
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
  const auto offset = [&](const std::byte* operand) {
    return encode_operand(part.tokens == 0 ? nullptr : operand, regions);
  };
  const std::uint64_t rows = part.tokens |
                             static_cast<std::uint64_t>(part.weight_dtype) << kWeightDTypeShift |
                             static_cast<std::uint64_t>(wants_wake) << kWakeShift;
  return {Signature::make(part.kind, part.dtype, part.algorithm, call_tokens, part.hidden,
                          part.sm_budget),
          {offset(part.input), offset(part.residual), offset(part.weight), offset(part.output),
           offset(part.residual_out), rows, std::bit_cast<std::uint32_t>(part.eps)}};
}

AllReduceOp Post::decode(const OperandRegions& regions) const {
  AllReduceOp op{.kind = signature.kind(),
                 .dtype = signature.dtype(),
                 .weight_dtype = static_cast<DType>(words[kRows] >> kWeightDTypeShift & 0xFF),
                 .algorithm = signature.algorithm(),
                 .sm_budget = static_cast<int>(signature.grid()),
                 .eps = std::bit_cast<float>(static_cast<std::uint32_t>(words[kEps])),
                 .tokens = static_cast<std::uint32_t>(words[kRows]),
                 .hidden = signature.hidden()};
  const auto operand = [&](Word word, std::int64_t bytes) {
    return decode_operand(words[word], bytes, regions);
  };
  op.input = operand(kInput, op.tensor_bytes());
  op.output = operand(kOutput, op.tensor_bytes());
  if (op.has_norm()) {
    op.residual = operand(kResidual, op.tensor_bytes());
    op.weight = operand(kWeight, op.weight_bytes());
    op.residual_out = operand(kResidualOut, op.tensor_bytes());
  }
  validate(op);
  return op;
}

bool Post::wants_wake() const { return (words[kRows] >> kWakeShift & 1) != 0; }

void Mailbox::write(std::uint64_t operation, const Post& post) {
  for (int i = 0; i < post.words_used(); ++i)
    store_shared(words[i], Tagged::make(operation, post.words[i]));
  header.write(operation, post.signature);
}

bool Mailbox::read(std::uint64_t operation, Post& post) const {
  if (!header.read(operation, post.signature)) return false;
  for (int i = 0; i < post.words_used(); ++i) {
    const std::uint64_t word = load_shared(words[i]);
    if (Tagged::lead(word, operation) != 0) return false;
    post.words[i] = Tagged::payload(word);
  }
  return true;
}

void Mailbox::clear() {
  for (std::uint64_t& word : words) store_shared(word, std::uint64_t{0});
  header.write(0, {});
  store_shared(completed, 0U);
}

}  // namespace commd
