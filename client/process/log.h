// The library's messages, on standard error.
#pragma once

#include <string_view>

namespace commd::client {

void log(std::string_view message);
void log(std::string_view buffer, std::string_view message);

}  // namespace commd::client
