#pragma once

#include <cstdint>

namespace commd {

/// When a programmatic dependent of a kernel may start.
enum class Release : std::uint8_t {
  kAtExit,
  /// The kernel can then end without more SMs on any GPU, so a dependent can hold up nothing.
  kOncePeersRun,
  kAtStart,
};

}  // namespace commd
