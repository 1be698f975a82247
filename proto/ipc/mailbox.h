// How a worker hands an operation to the daemon. Its stream waits for each operation before it
// posts the next, so one entry a rank is ring enough.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/all_reduce/op.h"
#include "kernels/core/verdict.h"

namespace commd {

/// An AllReduceOp with offsets into the arena for pointers, as Tagged payloads.
struct Post {
  enum Word : std::uint8_t {
    kInput,
    kResidual,
    kWeight,
    kOutput,
    kResidualOut,
    kRows,
    kEps,
    kWords
  };

  /// Of the whole call, of which this post may cover only some rows. Its grid is the SM budget.
  Signature signature;
  std::uint64_t words[kWords];

  /// Every operand of `part` must lie in the arena.
  static Post encode(const AllReduceOp& part, std::int64_t call_tokens, const std::byte* arena,
                     bool wants_wake);

  /// Trusts nothing: throws kInvalidArgument unless the result is valid and inside the arena.
  [[nodiscard]] AllReduceOp decode(std::byte* arena, std::int64_t arena_bytes) const;

  /// Whether the worker's stream waits on Mailbox::wake, or its kernel on Gate::completed.
  [[nodiscard]] bool wants_wake() const;
};

struct alignas(128) Mailbox {
  // The worker writes these.
  Header header;
  std::uint64_t words[Post::kWords];

  // The daemon answers in these, unless the worker's kernel waits in device memory.
  alignas(128) std::uint32_t completed;
  std::uint32_t sleepers;
  std::uint32_t wake;  ///< Set and reset, because a graph freezes the value that it waits for.

  void write(std::uint64_t operation, const Post& post);

  /// Copies the post of `operation`. False until all of it is there.
  bool read(std::uint64_t operation, Post& post) const;

  /// For judge_wait(). The owner may have finished the operation and posted its next.
  COMMD_HOST_DEVICE bool has_reached(std::uint64_t operation, Signature& signature) const {
    Signature posted{};
    if (!header.read(operation, posted))
      return Tagged::lead(load_shared(header.shape), operation) > 0;
    signature = posted;
    return true;
  }
};

/// A buffer's host memory, which all of its processes map.
struct SharedPage {
  static constexpr std::int64_t kBytes = 64 * kKiB;

  /// How long a worker of a failed buffer still waits for an operation that is_running().
  static constexpr std::uint64_t kGraceNs = 1'000'000'000;

  StatusPage status;
  alignas(64) std::uint32_t started;
  Mailbox mailboxes[kMaxRanks];

  /// The daemon announces an operation and then reads the abort word; a worker does the reverse.
  /// So either the operation never starts, or the worker knows not to reuse its operands yet.
  bool try_start(std::uint32_t operation) {
    std::atomic_ref(started).exchange(operation);
    if (std::atomic_ref(status.abort).load() == 0) return true;
    store_shared(started, operation - 1);
    return false;
  }

  /// For a worker that has seen the abort word set, and whose post is not complete.
  COMMD_HOST_DEVICE bool is_running(std::uint32_t operation) {
#ifdef __CUDA_ARCH__
    fence_system();
    return load_shared(started) == operation;
#else
    return std::atomic_ref(started).fetch_add(0) == operation;
#endif
  }
};
static_assert(sizeof(SharedPage) <= SharedPage::kBytes);

/// Whether a CPU thread may go on waiting for the daemon to run a post. Reports the fault if not.
bool may_await_daemon(SharedPage& page, const Waiter& waiter, std::uint64_t waited_ns);

}  // namespace commd
