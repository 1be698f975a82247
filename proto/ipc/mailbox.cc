#include "proto/ipc/mailbox.h"

#include <bit>

#include "kernels/core/fail.h"

namespace commd {
namespace {

constexpr std::uint64_t kAbsent = (std::uint64_t{1} << Tagged::kPayloadBits) - 1;
constexpr std::uint64_t kInArena = std::uint64_t{1} << (Tagged::kPayloadBits - 1);
constexpr int kWeightDTypeShift = 32;
constexpr int kWakeShift = 40;

}  // namespace

Post Post::encode(const AllReduceOp& part, std::int64_t call_tokens, const OperandRegions& regions,
                  bool wants_wake) {
  const auto offset = [&](const std::byte* operand) -> std::uint64_t {
    if (operand == nullptr || part.tokens == 0) return kAbsent;
    const auto from = [&](std::span<std::byte> region) {
      return reinterpret_cast<std::uintptr_t>(operand) -
             reinterpret_cast<std::uintptr_t>(region.data());
    };
    return from(regions.staging) < regions.staging.size() ? from(regions.staging)
                                                          : from(regions.arena) | kInArena;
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
  // Offsets have 48 bits, tokens 32 and the hidden size 16, so nothing here overflows.
  const auto operand = [&](Word word, std::int64_t bytes) -> std::byte* {
    if (words[word] == kAbsent) return nullptr;
    const bool in_arena = (words[word] & kInArena) != 0;
    const std::span<std::byte> region = in_arena ? regions.arena : regions.staging;
    const auto offset = static_cast<std::int64_t>(words[word] & (kInArena - 1));
    if (offset + bytes > std::ssize(region)) {
      fail(ErrorCode::kInvalidArgument, "{} bytes at offset {} pass the end of {} at {}", bytes,
           offset, in_arena ? "the arena" : "staging", region.size());
    }
    return region.data() + offset;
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
  for (int i = 0; i < Post::kWords; ++i)
    store_shared(words[i], Tagged::make(operation, post.words[i]));
  header.write(operation, post.signature);
}

bool Mailbox::read(std::uint64_t operation, Post& post) const {
  if (!header.read(operation, post.signature)) return false;
  for (int i = 0; i < Post::kWords; ++i) {
    const std::uint64_t word = load_shared(words[i]);
    if (Tagged::lead(word, operation) != 0) return false;
    post.words[i] = Tagged::payload(word);
  }
  return true;
}

void Mailbox::clear() {
  write(0, {});
  store_shared(completed, 0U);
}

}  // namespace commd
