#pragma once

#include <chrono>

namespace commd {

using Clock = std::chrono::steady_clock;

}  // namespace commd
