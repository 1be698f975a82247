// Options, completed from the environment and checked.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "commd/commd.h"
#include "commd/v1/buffer.pb.h"

namespace commd::client {

struct Settings {
  v1::Launch launch = v1::LAUNCH_UNSPECIFIED;
  std::uint64_t timeout_ns = 0;
  std::uint64_t join_timeout_ns = 0;
  OnFault on_fault = OnFault::kRaise;
  bool shrinks = false;

  static Settings from(const JoinOptions& options);
};

/// JoinOptions::job, or else what the environment says. It may be empty.
std::string job_name(const JoinOptions& options);

ClientOptions with_defaults(ClientOptions options);

/// Throws unless `seconds` is above 0. Infinity becomes some decades.
std::uint64_t to_nanoseconds(std::string_view name, double seconds);

}  // namespace commd::client
