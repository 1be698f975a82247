#include "daemon/executor/persistent/persistent_kernel.h"

#include <algorithm>

namespace commd::daemon {

bool PersistentKernel::is_worth_trying() {
  if (skips_ == 0) return true;
  --skips_;
  return false;
}

void PersistentKernel::begin(PersistentWords& words, int ranks) {
  store_sys(words.recalled, 0U);
  for (std::uint32_t& begun : words.begun) store_sys(begun, 0U);
  words_ = &words;
  ranks_ = ranks;
}

std::optional<std::uint32_t> PersistentKernel::try_end(bool gone) {
  constexpr int kMostSkips = 63;
  std::uint32_t further = 0;
  for (int rank = 0; rank < ranks_; ++rank) {
    const std::uint32_t begun = load_sys(words_->begun[rank]);
    if (begun == 0 && !gone) return std::nullopt;
    if (begun > 0) further = std::max(further, begun - 1);
  }
  words_ = nullptr;
  operations_ += further;
  skips_ = further > 0 ? 0 : next_skips_;
  next_skips_ = further > 0 ? 0 : std::min(2 * skips_ + 1, kMostSkips);
  return further;
}

}  // namespace commd::daemon
