// A small all-reduce's kernel may linger: it stays on the GPU, and runs the posts that follow for
// as long as they differ only in their operands. Those need no CPU and no launch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/all_reduce/operands.h"
#include "kernels/core/cuda_launch.h"
#include "proto/ipc/mailbox.h"

namespace commd::daemon {

/// Host memory that only the daemon and its kernels touch.
struct PersistentWords {
  std::uint32_t recalled;  ///< Not 0 if other work is waiting for the streams.
  /// 0 until that rank's kernel ends. Then how many operations it may have begun, its first too.
  std::uint32_t begun[kMaxRanks];
};

/// What one rank's kernel takes on.
struct PostTemplate {
  /// One of the words of Gate::posted.
  struct Word {
    std::uint64_t payload;
    /// If not 0, the word may instead name any operand of this size.
    std::uint32_t operand_bytes;
    bool is_optional;
  };

  Word words[Gate::kPostedWords];
  const std::uint64_t* posted;  ///< The worker's Gate::posted.
  std::uint64_t operation;      ///< The worker's number for the first.
  std::byte* staging;           ///< The arena follows it.
  std::int64_t staging_bytes;
  std::int64_t arena_bytes;
  std::uint64_t idle_ns;
  /// It lingers no longer than this, since loading or mapping may wait for every kernel.
  std::uint64_t life_ns = 5'000'000;
  PersistentWords* page;

  static constexpr std::uint32_t kNoOperand = 0xFFFFFFFE;
  static constexpr std::uint32_t kRefused = 0xFFFFFFFF;

  /// Checks word `index` of a post, trusting nothing. Returns kRefused, kNoOperand, or where the
  /// operand starts, in packets from `staging`.
  [[nodiscard]] COMMD_HOST_DEVICE std::uint32_t judge(int index, std::uint64_t payload) const {
    const Word& word = words[index];
    if (word.operand_bytes == 0) return payload == word.payload ? kNoOperand : kRefused;
    if (payload == Post::kAbsent) return word.is_optional ? kNoOperand : kRefused;
    const bool in_arena = (payload & Post::kInArena) != 0;
    const auto offset = static_cast<std::int64_t>(payload & (Post::kInArena - 1));
    const std::int64_t packet = (offset + (in_arena ? staging_bytes : 0)) / kPacketBytes;
    const bool fits = offset + word.operand_bytes <= (in_arena ? arena_bytes : staging_bytes);
    return fits && offset % kPacketBytes == 0 && packet < kNoOperand
               ? static_cast<std::uint32_t>(packet)
               : kRefused;
  }
};

/// Whether a kernel that lingers can run `op`, and would hold little of the GPU.
bool can_linger(const AllReduceOp& op, const Group& group, const GpuShare& share);

/// All of PostTemplate that follows from a post, which decodes to `op` in `regions`.
PostTemplate template_for(const Post& post, const AllReduceOp& op, const OperandRegions& regions);

void load_persistent_kernels();

/// Like gpu::launch_all_reduce(). All ranks' kernels must linger, or none.
void launch_persistent(const AllReduceOp& op, const Group& group, const GpuShare& share,
                       gpu::Stream stream, const Completion& completion,
                       const PostTemplate& expected);

}  // namespace commd::daemon
