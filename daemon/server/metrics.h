#pragma once

#include <memory>
#include <string>

#include "daemon/registry/registry.h"

namespace commd::daemon {

/// Serves /metrics on `address`, which is HOST:PORT, for as long as the result is held.
std::shared_ptr<void> serve_metrics(const std::string& address, const Platform& platform,
                                    Registry& registry);

}  // namespace commd::daemon
