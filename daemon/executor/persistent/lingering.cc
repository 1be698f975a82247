#include "daemon/executor/persistent/lingering.h"

#include <algorithm>

namespace commd::daemon {

bool Lingering::is_worth_trying() {
  if (skips_ == 0) return true;
  --skips_;
  return false;
}

void Lingering::begin(LingerWords& words, int ranks) {
  store_shared(words.recalled, 0U);
  for (std::uint32_t& begun : words.begun) store_shared(begun, 0U);
  words_ = &words;
  ranks_ = ranks;
}

std::optional<std::uint32_t> Lingering::try_end(bool gone) {
  constexpr int kMostSkips = 63;
  std::uint32_t further = 0;
  for (int rank = 0; rank < ranks_; ++rank) {
    const std::uint32_t begun = load_shared(words_->begun[rank]);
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
