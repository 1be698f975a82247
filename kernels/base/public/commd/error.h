#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#define COMMD_API __attribute__((visibility("default")))

namespace commd {

enum class ErrorCode : std::uint8_t {
  kInvalidArgument,   ///< The request can never succeed as written.
  kNotFound,          ///< No such buffer or device.
  kConflict,          ///< Clashes with what exists: a taken rank, another job, a buffer in use.
  kUnavailable,       ///< No daemon, no driver, or no path between the GPUs.
  kOutOfMemory,       ///< Or past one of the daemon's limits.
  kTimeout,           ///< A rank did not arrive before the deadline.
  kMismatch,          ///< Ranks gave different specs, or made different calls.
  kAborted,           ///< A rank or the daemon went away, or the buffer was destroyed or closed.
  kPermissionDenied,  ///< The buffer or the GPU is another user's.
  kInternal,          ///< The operating system or the driver failed.
  kSpoiled,           ///< A rank was masked, so a step is not whole. The buffer goes on.
};

/// The one exception type that commd throws.
class COMMD_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace commd
