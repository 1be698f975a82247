// The one way in which a host kernel waits.
#pragma once

#include <chrono>
#include <cstdint>

#include "kernels/base/portable.h"

namespace commd::host {

/// Returns when `word` may differ from `seen`, or after `timeout`. Works across processes.
void sleep_on(const std::uint32_t& word, std::uint32_t seen, std::chrono::nanoseconds timeout);

/// Polls for a few microseconds, yielding the core to any rank that needs it. True if `word` moved.
bool spin_on(const std::uint32_t& word, std::uint32_t seen);

/// Waits until `word` differs from `seen`. False if `keep_waiting(waited_ns)` says to stop first.
/// The word must change through publish_change() or ring().
template <class KeepWaiting>
bool wait_for_change(const std::uint32_t& word, std::uint32_t seen, std::uint32_t& sleepers,
                     KeepWaiting keep_waiting) {
  constexpr std::chrono::milliseconds kLookInterval{10};
  if (spin_on(word, seen)) return true;
  const auto start = std::chrono::steady_clock::now();
  const std::atomic_ref count(sleepers);
  while (true) {
    ++count;
    sleep_on(word, seen, kLookInterval);
    --count;
    if (load_sys(word) != seen) return true;
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
    if (!keep_waiting(static_cast<std::uint64_t>(waited.count()))) return false;
  }
}

void publish_change(std::uint32_t& word, std::uint32_t value, std::uint32_t& sleepers);
/// The same for a word that several may change at once, and whose value means nothing.
void ring(std::uint32_t& word, std::uint32_t& sleepers);

}  // namespace commd::host
