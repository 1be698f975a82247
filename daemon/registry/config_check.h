#pragma once

#include "daemon/config/config.h"

namespace commd::daemon {

/// Throws kInvalidArgument if the config's buffers break its own limits or rules, so that no daemon
/// could make them all. It looks at no device.
void check_consistency(const Config& config);

}  // namespace commd::daemon
