#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>

#include "daemon/memory/peer_probe.h"
#include "daemon/registry/config_check.h"
#include "daemon/server/logging.h"
#include "daemon/server/main_loop.h"
#include "daemon/server/server.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "proto/ipc/sockets.h"

namespace commd::daemon {
namespace {

/// Must run before any thread starts.
void prepare_process() {
  // Streams that share a hardware queue would block each other's ranks. The driver reads this once.
  // There is one for each of 16 ranks and a few spare, since each adds 15 ms to making a context.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "20", 1);  // NOLINT(concurrency-mt-unsafe)
  // NCCL's own monitor would keep a port open for good.
  setenv("NCCL_RAS_ENABLE", "0", 0);  // NOLINT(concurrency-mt-unsafe)
  // A call that connects would wait for its peers, and one that blocks cannot be aborted.
  setenv("NCCL_RUNTIME_CONNECT", "0", 1);  // NOLINT(concurrency-mt-unsafe)
  // A port is open before anyone learns of it, so one that refuses has gone. NCCL would try it for
  // a minute.
  setenv("NCCL_SOCKET_RETRY_CNT", "3", 0);  // NOLINT(concurrency-mt-unsafe)
  // NCCL carries a node's own traffic when peer access fails, and must not trust PCIe either.
  setenv("NCCL_P2P_LEVEL", "NVL", 0);  // NOLINT(concurrency-mt-unsafe)
  for (const auto resource : {RLIMIT_NOFILE, RLIMIT_MEMLOCK}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0) continue;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
  }
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
}

int start(int argc, char** argv, const UniqueFd& signals) {
  std::string config_path;
  Config flags;
  bool only_check = false;
  CLI::App app("Owns the buffers that LLM inference workers communicate through.", "commd");
  app.set_version_flag("--version", COMMD_VERSION);
  auto* config_flag = app.add_option(
      "--config", config_path, "A TOML file of settings, read again at SIGHUP; flags win over it");
  app.add_flag("--check-config", only_check, "Check that file and exit")->needs(config_flag);
  app.add_option("--socket", flags.socket, "Unix socket to serve; by default, COMMD_SOCKET");
  const auto* backend =
      app.add_option("--backend", flags.backend, "auto is cuda if there is a GPU, else host")
          ->transform(CLI::IsMember({"auto", "cuda", "host"}, CLI::ignore_case))
          ->capture_default_str();
  app.add_option("--metrics-address", flags.metrics_address,
                 "HOST:PORT for Prometheus; by default, none");
  CLI11_PARSE(app, argc, argv);

  const auto load_config = [&] {
    Config config = *config_flag ? read_config(config_path) : Config();
    if (!flags.socket.empty()) config.socket = flags.socket;
    if (config.socket.empty()) config.socket = default_socket_path();
    check_socket_path(fd_socket_path(config.socket));
    if (*backend) config.backend = flags.backend;
    if (!flags.metrics_address.empty())
      check_metrics_address(config.metrics_address = flags.metrics_address);
    return config;
  };
  if (only_check) {
    check_consistency(load_config());
    fmt::print("{} is valid\n", plain(config_path));
  } else {
    serve(load_config, signals);
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace commd::daemon

int main(int argc, char** argv) try {
#ifdef COMMD_CUDA
  if (argc > 1 && argv[1] == std::string_view(commd::daemon::kProbeCommand))
    return commd::daemon::peer_probe_main(std::span(argv, argc).subspan(2));
#endif
  commd::daemon::prepare_process();
  const commd::UniqueFd signals = commd::daemon::catch_signals();
  commd::daemon::set_up_logging("text", "info");
  return commd::daemon::start(argc, argv, signals);
} catch (const std::exception& error) {
  spdlog::error("{}", error.what());
  return EXIT_FAILURE;
}
