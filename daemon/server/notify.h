#pragma once

#include <string_view>

namespace commd::daemon {

/// Sends lines such as "READY=1" to the supervisor that NOTIFY_SOCKET names, if any. This is
/// systemd's sd_notify protocol.
void notify_supervisor(std::string_view state);

}  // namespace commd::daemon
