#pragma once

#include <cstdint>
#include <random>

namespace commd::daemon {

/// Never 0, which stands for none.
inline std::uint64_t random_id() {
  std::random_device random;
  return std::uniform_int_distribution<std::uint64_t>(1)(random);
}

}  // namespace commd::daemon
