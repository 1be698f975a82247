#include "kernels/core/host_wait.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace commd::host {

void sleep_on(const std::uint32_t& word, std::uint32_t seen, std::chrono::nanoseconds timeout) {
  const timespec relative{timeout.count() / std::nano::den, timeout.count() % std::nano::den};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &relative, nullptr, 0);
}

bool spin_on(const std::uint32_t& word, std::uint32_t seen) {
  constexpr int kYields = 64;
  for (int yields = 0; yields < kYields; ++yields) {
    if (load_sys(word) != seen) return true;
    sched_yield();
  }
  return false;
}

namespace {

/// The change and this load are sequentially consistent: either this sees the sleeper, or its futex
/// sees the value.
void wake(std::uint32_t& word, std::uint32_t& sleepers) {
  if (std::atomic_ref(sleepers).load() != 0)
    syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace

void publish_change(std::uint32_t& word, std::uint32_t value, std::uint32_t& sleepers) {
  std::atomic_ref(word).store(value);
  wake(word, sleepers);
}

void ring(std::uint32_t& word, std::uint32_t& sleepers) {
  ++std::atomic_ref(word);
  wake(word, sleepers);
}

}  // namespace commd::host
