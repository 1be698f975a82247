#pragma once

#include <functional>

#include "daemon/config/config.h"
#include "kernels/base/unique_fd.h"

namespace commd::daemon {

/// Runs the daemon until one of `signals` stops it. It calls `load_config` first, and at each
/// SIGHUP.
void serve(const std::function<Config()>& load_config, const UniqueFd& signals);

}  // namespace commd::daemon
