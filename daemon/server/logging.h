#pragma once

#include <string>

namespace commd::daemon {

/// Sends the log to standard error, a line for each event. `format` is "text" or "json".
void set_up_logging(const std::string& format, const std::string& level);

}  // namespace commd::daemon
