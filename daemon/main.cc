#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server_posix.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>

#include "daemon/listener.h"
#include "daemon/service.h"
#include "kernels/core/fail.h"
#include "proto/ipc/sockets.h"

namespace commd::daemon {
namespace {

/// Must run before any thread starts. Returns a descriptor that is readable when it is time to
/// stop.
UniqueFd prepare_process() {
  // Streams that share a hardware queue would block each other's ranks. The driver reads this once.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);  // NOLINT(concurrency-mt-unsafe)
  umask(S_IRWXO);                                  // Only the daemon's user and group may connect.
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  UniqueFd stop(signalfd(-1, &signals, SFD_CLOEXEC));
  if (!stop) fail_errno("watch for signals");
  return stop;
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

void run(const std::string& socket_path, const std::string& backend) {
  const UniqueFd stop = prepare_process();
  Listener listener(socket_path);
  Platform& platform = choose_platform(backend);
  Tokens tokens;
  Registry registry(platform);
  Service service(platform, registry, tokens);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  const std::unique_ptr<grpc::Server> server =
      grpc::ServerBuilder().RegisterService(&service).BuildAndStart();
  if (!server) fail(ErrorCode::kInternal, "the gRPC server did not start");
  server->GetHealthCheckService()->SetServingStatus(v1::BufferService::service_full_name(), true);

  spdlog::info("commd {} is serving {} on the {} backend", COMMD_VERSION, socket_path,
               platform.backend() == v1::BACKEND_CUDA ? "cuda" : "host");
  listener.serve(
      [&](UniqueFd connection) {
        grpc::AddInsecureChannelFromFd(server.get(), connection.release());
      },
      tokens, stop);

  spdlog::info("stopping");
  registry.shut_down();
  // Long enough for joining ranks to hear why. Leases never end by themselves.
  server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(100));
}

}  // namespace
}  // namespace commd::daemon

int main(int argc, char** argv) try {
  spdlog::set_default_logger(spdlog::stderr_color_mt("commd"));
  std::string socket_path = commd::default_socket_path();
  std::string backend = "auto";
  CLI::App app("Owns the buffers that LLM inference workers communicate through.", "commd");
  app.set_version_flag("--version", COMMD_VERSION);
  app.add_option("--socket", socket_path, "Unix socket to serve; COMMD_SOCKET sets the default")
      ->capture_default_str();
  app.add_option("--backend", backend, "auto is cuda if there is a usable GPU, else host")
      ->check(CLI::IsMember({"auto", "cuda", "host"}))
      ->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  commd::daemon::run(socket_path, backend);
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  spdlog::error("{}", error.what());
  return EXIT_FAILURE;
}
