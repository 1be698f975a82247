#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <cstdint>
#include <string_view>
#include <system_error>
#include <utility>

#include "commd/error.h"

namespace commd {

/// For a number that another process has written.
constexpr ErrorCode to_error_code(std::uint64_t number) {
  return number < static_cast<int>(ErrorCode::kInternal) ? static_cast<ErrorCode>(number)
                                                         : ErrorCode::kInternal;
}

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void fail_invalid(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

inline void require_range(std::string_view name, std::int64_t value, std::int64_t low,
                          std::int64_t high) {
  if (value < low || value > high)
    fail_invalid("{} {} is outside {} to {}", name, value, low, high);
}

/// Throws for a system call that has just failed.
[[noreturn]] inline void fail_errno(std::string_view action, int number = errno) {
  const bool exhausted =
      number == ENOMEM || number == ENOSPC || number == EMFILE || number == ENFILE;
  fail(exhausted ? ErrorCode::kOutOfMemory : ErrorCode::kInternal, "cannot {}: {}", action,
       std::generic_category().message(number));
}

}  // namespace commd
