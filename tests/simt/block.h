// A thread block on the CPU. Each of its threads is a fiber, and they take turns at random.
//
// Stores to another GPU's memory wait in a buffer, from which they land in any order, a word at a
// time. Only a fence or the block's end empties it. So a missing fence shows, as it cannot on one
// GPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace commd::simt {

struct Launch {
  int blocks;
  int threads;
  std::uint32_t seed;
  std::function<bool(const void*)> is_remote;
  std::function<void()> kernel;
};

/// Each block is a thread of the process, and is held up now and then.
void run(const Launch& launch);

// The rest is for the kernel's threads.

int thread_index();
int block_index();
int grid_blocks();

/// Lets other threads run.
void yield();
/// Waits for the whole warp, and returns each lane's `value`. All must give the same `instruction`.
const std::array<std::uint64_t, 32>& gather(const char* instruction, std::uint64_t value);
/// Waits for the whole block. True if any thread votes so.
bool barrier(bool vote);
/// A second barrier, for so many of the threads.
bool barrier(bool vote, int threads);

/// Of 1, 2, 4 or 8 bytes, which land together.
void store(void* to, std::uint64_t bits, std::size_t bytes);
void fence();

}  // namespace commd::simt
