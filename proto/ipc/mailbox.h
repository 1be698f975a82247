// How a worker hands an operation to the daemon. Its stream waits for each operation before it
// posts the next, so one entry a rank is ring enough.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/all_reduce/op.h"
#include "kernels/core/signature.h"
#include "kernels/moe/op.h"

namespace commd {

/// Where a post's operands may lie, as one process has a rank's memory mapped.
struct OperandRegions {
  std::span<std::byte> staging;
  std::span<std::byte> arena;
};

/// An operation with offsets into OperandRegions for pointers, as Tagged payloads.
struct Post {
  static constexpr int kWords = 30;
  /// A sum or a plain norm has its operands in the first words, and needs no more than these.
  static constexpr int kShortWords = 8;
  // An operand's word is this, or its offset in staging, or its offset in the arena and that bit.
  static constexpr std::uint64_t kAbsent = (std::uint64_t{1} << Tagged::kPayloadBits) - 1;
  static constexpr std::uint64_t kInArena = std::uint64_t{1} << (Tagged::kPayloadBits - 1);

  /// Of the whole call, of which this post may cover only some rows. Its grid is the SM budget.
  Signature signature;
  std::uint64_t words[kWords];

  /// The commonest calls need few.
  [[nodiscard]] int words_used() const;

  // Every operand must lie in `regions`.
  static Post encode(const AllReduceOp& part, std::int64_t call_tokens,
                     const OperandRegions& regions, bool wants_wake);
  static Post encode(const MoeOp& op, const OperandRegions& regions, bool wants_wake);

  // These trust nothing: they throw kInvalidArgument unless the result is valid and in `regions`.
  [[nodiscard]] AllReduceOp decode(const OperandRegions& regions, int rank, int world_size) const;
  [[nodiscard]] MoeOp decode_moe(const OperandRegions& regions, int rank, int world_size) const;

  /// Whether the worker's stream waits on Mailbox::wake, or its kernel on Gate::completed.
  [[nodiscard]] bool wants_wake() const;
};

struct alignas(128) Mailbox {
  static constexpr int kHeaderWords = sizeof(Header) / sizeof(std::uint64_t);

  // The worker writes these.
  Header header;
  std::uint64_t words[Post::kWords];

  // The daemon answers in these, unless the worker's kernel waits in device memory.
  alignas(128) std::uint32_t completed;
  std::uint32_t wake;  ///< Set and reset, because a graph freezes the value that it waits for.
  std::uint32_t sleepers;

  void write(std::uint64_t operation, const Post& post);

  /// Copies the post of `operation`. False until all of it is there.
  bool read(std::uint64_t operation, Post& post) const;

  /// Back to before the first operation.
  void clear();

  /// For judge_wait(). The owner may have finished the operation and posted its next.
  COMMD_HOST_DEVICE bool has_reached(std::uint64_t operation, Signature& signature) const {
    Signature posted{};
    if (!header.read(operation, posted)) return Tagged::lead(load_sys(header.shape), operation) > 0;
    signature = posted;
    return true;
  }
};
static_assert(offsetof(Mailbox, wake) == offsetof(Mailbox, completed) + 4);  // See Completion.

}  // namespace commd
