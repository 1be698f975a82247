#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "daemon/executor/persistent/post_template.h"

namespace commd::daemon {

/// The CPU's view of one buffer's lingering kernels.
class PersistentKernel {
 public:
  /// Asked once for each operation that could linger. It says no more often as kernels go on
  /// lingering in vain.
  bool is_worth_trying();

  /// Comes before the launches.
  void begin(PersistentWords& words, int ranks);
  [[nodiscard]] bool is_under_way() const { return words_ != nullptr; }
  /// Ends it, if every rank's kernel has said that it is leaving or all are known to be `gone`.
  /// Returns how many operations they began after their first.
  std::optional<std::uint32_t> try_end(bool gone);

  /// The sum of those. Any thread may ask.
  [[nodiscard]] std::uint64_t operations() const { return operations_; }

 private:
  PersistentWords* words_ = nullptr;
  int ranks_ = 0;
  int skips_ = 0;
  int next_skips_ = 0;
  std::atomic<std::uint64_t> operations_{0};
};

}  // namespace commd::daemon
