#pragma once

#include <string>

#include "proto/platform/platform.h"

namespace commd::daemon {

/// `backend` is "auto", "cuda" or "host". The first is the host only where there is no GPU to use:
/// if there is one whose driver is late or broken, this throws kUnavailable.
Platform& choose_platform(const std::string& backend);

}  // namespace commd::daemon
