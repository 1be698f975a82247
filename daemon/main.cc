#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server_posix.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>

#include "daemon/housekeeper.h"
#include "daemon/listener.h"
#include "daemon/logging.h"
#include "daemon/metrics.h"
#include "daemon/notify.h"
#include "daemon/service.h"
#include "kernels/core/fail.h"
#include "kernels/core/text.h"
#include "proto/convert.h"
#include "proto/ipc/sockets.h"

namespace commd::daemon {
namespace {

/// Must run before any thread starts.
void prepare_process() {
  // Streams that share a hardware queue would block each other's ranks. The driver reads this once.
  // There is one for each of 16 lanes and a few spare, since each adds 15 ms to making a context.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "20", 1);  // NOLINT(concurrency-mt-unsafe)
  // NCCL's own monitor would keep a port open for good.
  setenv("NCCL_RAS_ENABLE", "0", 0);  // NOLINT(concurrency-mt-unsafe)
  // A graph must not tie NCCL to memory that a resize replaces.
  setenv("NCCL_GRAPH_REGISTER", "0", 1);  // NOLINT(concurrency-mt-unsafe)
  // A port is open before anyone learns of it, so one that refuses has gone. NCCL would try it for
  // a minute.
  setenv("NCCL_SOCKET_RETRY_CNT", "3", 0);  // NOLINT(concurrency-mt-unsafe)
  for (const auto resource : {RLIMIT_NOFILE, RLIMIT_MEMLOCK}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0) continue;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
  }
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
}

Platform& choose_platform(const std::string& backend) {
  if (backend == "host") return host_platform();
  try {
    return platform_for(v1::BACKEND_CUDA);
  } catch (const Error& error) {
    if (backend == "cuda") throw;
    spdlog::info("using the host backend: {}", error.what());
    return host_platform();
  }
}

std::unique_ptr<grpc::Server> start_server(Service& service) {
  // Each call takes a thread, and no request is near this size.
  constexpr int kMaxCallsPerConnection = 32;
  constexpr int kMaxRequestBytes = 64 * kKiB;
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  std::unique_ptr<grpc::Server> server =
      grpc::ServerBuilder()
          .AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsPerConnection)
          .SetMaxReceiveMessageSize(kMaxRequestBytes)
          .RegisterService(&service)
          .BuildAndStart();
  if (!server) fail(ErrorCode::kInternal, "the gRPC server did not start");
  server->GetHealthCheckService()->SetServingStatus(v1::BufferService::service_full_name(), true);
  return server;
}

void run(const Config& config) {
  prepare_process();
  const UniqueFd signals = catch_stop_signals();
  Listener listener(config);
  Platform& platform = choose_platform(config.backend);
  Tokens tokens;
  Registry registry(platform, config, tokens, Records(config.socket + ".state"));
  Connections connections(config.limits.connections_per_uid);
  Service service(platform, registry, connections);
  const std::shared_ptr<void> metrics =
      config.metrics_address.empty() ? nullptr
                                     : serve_metrics(config.metrics_address, platform, registry);
  const std::unique_ptr<grpc::Server> server = start_server(service);

  spdlog::info("commd {} is serving {} on the {} backend", COMMD_VERSION, config.socket,
               backend_name(platform.backend()));
  notify_supervisor("READY=1");
  const Housekeeper housekeeper(registry, signals, config.drain, [&] {
    service.mark_draining();
    server->GetHealthCheckService()->SetServingStatus(false);
    notify_supervisor("STOPPING=1");
  });
  listener.serve(
      [&](UniqueFd connection) {
        if (connections.add(connection.get()))
          grpc::AddInsecureChannelFromFd(server.get(), connection.release());
      },
      tokens, housekeeper.stop());

  spdlog::info("stopping");
  registry.shut_down();
  // Long enough for joining ranks to hear why. Leases never end by themselves.
  server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(100));
}

int start(int argc, char** argv) {
  std::string config_path;
  Config flags;
  bool only_check = false;
  CLI::App app("Owns the buffers that LLM inference workers communicate through.", "commd");
  app.set_version_flag("--version", COMMD_VERSION);
  auto* config_flag =
      app.add_option("--config", config_path, "A TOML file of settings; flags win over it");
  app.add_flag("--check-config", only_check, "Check that file and exit")->needs(config_flag);
  app.add_option("--socket", flags.socket, "Unix socket to serve; by default, COMMD_SOCKET");
  const auto* backend =
      app.add_option("--backend", flags.backend, "auto is cuda if there is a usable GPU, else host")
          ->check(CLI::IsMember({"auto", "cuda", "host"}))
          ->capture_default_str();
  app.add_option("--metrics-address", flags.metrics_address,
                 "HOST:PORT for Prometheus; by default, none");
  CLI11_PARSE(app, argc, argv);

  Config config = *config_flag ? read_config(config_path) : Config();
  if (!flags.socket.empty()) config.socket = flags.socket;
  if (config.socket.empty()) config.socket = default_socket_path();
  if (*backend) config.backend = flags.backend;
  if (!flags.metrics_address.empty())
    check_metrics_address(config.metrics_address = flags.metrics_address);
  if (only_check) {
    fmt::print("{} is valid\n", plain(config_path));
  } else {
    set_up_logging(config.log_format, config.log_level);
    run(config);
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace commd::daemon

int main(int argc, char** argv) try {
  commd::daemon::set_up_logging("text", "info");
  return commd::daemon::start(argc, argv);
} catch (const std::exception& error) {
  spdlog::error("{}", error.what());
  return EXIT_FAILURE;
}
