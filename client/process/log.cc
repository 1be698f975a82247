#include "client/process/log.h"

#include <fmt/core.h>

#include <cstdio>

#include "kernels/base/text.h"

namespace commd::client {

void log(std::string_view message) {
  static_cast<void>(std::fputs(fmt::format("commd: {}\n", message).c_str(), stderr));
}

void log(std::string_view buffer, std::string_view message) {
  log(fmt::format("buffer {}: {}", quote(buffer), message));
}

}  // namespace commd::client
