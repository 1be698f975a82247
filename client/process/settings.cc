#include "client/process/settings.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "proto/convert.h"
#include "proto/ipc/sockets.h"

namespace commd::client {
namespace {

std::string_view environment(const char* variable, std::string_view fallback) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && *value != '\0' ? value : fallback;
}

std::uint64_t duration(const char* name, std::optional<double> given, const char* variable,
                       std::string_view fallback = "600") {
  if (given) return to_nanoseconds(name, *given);
  const std::string_view text = environment(variable, fallback);
  double seconds = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), seconds);
  if (error != std::errc() || end != text.end())
    fail_invalid("{} is {}, not a number of seconds", variable, quote(text));
  return to_nanoseconds(variable, seconds);
}

v1::Launch launch_of(std::optional<Launch> given) {
  if (given == Launch::kDaemon) return v1::LAUNCH_DAEMON;
  if (given == Launch::kInline) return v1::LAUNCH_INLINE;
  try {
    return parse_launch(given ? "auto" : environment("COMMD_LAUNCH", "auto"));
  } catch (const Error& error) {
    fail_invalid("COMMD_LAUNCH: {}", error.what());
  }
}

OnFault on_fault_of(std::optional<OnFault> given) {
  if (given) return *given;
  const std::string text = lower_case(environment("COMMD_ON_FAULT", "raise"));
  if (text != "raise" && text != "exit")
    fail_invalid("COMMD_ON_FAULT is {}, not raise or exit", quote(text));
  return text == "exit" ? OnFault::kExit : OnFault::kRaise;
}

}  // namespace

Settings Settings::from(const JoinOptions& options) {
  return {launch_of(options.launch), duration("timeout", options.timeout_s, "COMMD_TIMEOUT"),
          duration("join_timeout", options.join_timeout_s, "COMMD_JOIN_TIMEOUT"),
          on_fault_of(options.on_fault), options.shrinks};
}

std::string job_name(const JoinOptions& options) {
  if (options.job) return *options.job;
  if (const auto name = environment("COMMD_JOB", ""); !name.empty()) return std::string(name);
  // No two jobs can meet at one address. A loopback address means one only in a network namespace.
  if (const auto port = environment("MASTER_PORT", ""); !port.empty()) {
    const std::string_view host = environment("MASTER_ADDR", "localhost");
    const bool is_loopback = host == "localhost" || host == "::1" || host.starts_with("127.");
    std::error_code ignored;
    return fmt::format(
        "MASTER={}:{}",
        is_loopback ? std::filesystem::read_symlink("/proc/self/ns/net", ignored).native() : host,
        port);
  }
  for (const char* variable : {"PADDLE_MASTER", "PMIX_NAMESPACE", "RAY_JOB_ID"}) {
    if (const auto value = environment(variable, ""); !value.empty())
      return fmt::format("{}={}", variable, value);
  }
  const std::string_view job = environment("SLURM_JOB_ID", "");
  return job.empty() ? "" : fmt::format("SLURM={}.{}", job, environment("SLURM_STEP_ID", "batch"));
}

ClientOptions with_defaults(ClientOptions options) {
  if (options.socket.empty()) options.socket = default_socket_path();
  if (options.name_space.empty())
    options.name_space = environment("COMMD_NAMESPACE", kDefaultNamespace);
  if (options.wait_s != 0.0)
    options.wait_s =
        static_cast<double>(duration("wait", options.wait_s, "COMMD_JOIN_TIMEOUT", "30")) / 1e9;
  return options;
}

std::uint64_t to_nanoseconds(std::string_view name, double seconds) {
  constexpr double kForever = 1e9;
  if (!(seconds > 0))
    fail_invalid("{} is {}; it must be a number of seconds above 0", name, seconds);
  return static_cast<std::uint64_t>(std::max(std::min(seconds, kForever) * 1e9, 1.0));
}

}  // namespace commd::client
