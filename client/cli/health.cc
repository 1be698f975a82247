#include <fmt/core.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/control/wait_for_daemon.h"
#include "kernels/base/text.h"
#include "proto/convert.h"

namespace commd::cli {

// gRPC's own health service would answer while the registry is stuck. This call does not.
bool health(const Globals& globals, const HealthFlags& flags) {
  ClientOptions options = globals.client;
  options.wait_s = flags.wait_s;
  const v1::ListDevicesResponse daemon =
      client::wait_for_daemon(options, to_millis(flags.timeout_s));
  const std::string status = daemon.draining() ? "draining" : "serving";
  if (globals.json) {
    print_json(to_object(
        {"status", "daemon_version", "backend", "socket"},
        {status, daemon.daemon_version(), backend_name(daemon.backend()), options.socket}));
  } else {
    fmt::print("commd {} is {} at {}, on the {} backend\n", daemon.daemon_version(), status,
               options.socket, backend_name(daemon.backend()));
  }
  // These are no reason for a probe to restart it.
  for (const std::string& problem : daemon.problems())
    fmt::print(stderr, "commctl: warning: {}\n", plain(problem));
  return !daemon.draining();
}

}  // namespace commd::cli
