#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "commd/error.h"
#include "kernels/core/status_page.h"

namespace commd {

/// The error that ended `buffer`, if any has.
std::optional<Error> read_fault(const StatusPage& status, std::string_view buffer);

/// Words for a value of RankStatus::late.
std::string describe_lateness(const StatusPage& status, std::string_view buffer,
                              std::uint64_t late);

}  // namespace commd
