#include "daemon/server/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server_posix.h>
#include <spdlog/spdlog.h>

#include "daemon/registry/config_check.h"
#include "daemon/server/backend_choice.h"
#include "daemon/server/leases.h"
#include "daemon/server/listener.h"
#include "daemon/server/logging.h"
#include "daemon/server/main_loop.h"
#include "daemon/server/message_cap.h"
#include "daemon/server/metrics.h"
#include "daemon/server/notify.h"
#include "kernels/base/fail.h"
#include "kernels/base/sleep.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

/// The keys that differ, of those that only a restart takes up.
std::vector<std::string_view> find_fixed_changes(const Config& old, const Config& next) {
  std::vector<std::string_view> keys;
  const auto compare = [&](std::string_view key, auto field) {
    if (old.*field != next.*field) keys.push_back(key);
  };
  compare("socket", &Config::socket);
  compare("socket_mode", &Config::socket_mode);
  compare("socket_group", &Config::socket_group);
  compare("backend", &Config::backend);
  compare("metrics_address", &Config::metrics_address);
  compare("log_format", &Config::log_format);
  compare("drain_seconds", &Config::drain);
  compare("linger_microseconds", &Config::linger);
  compare("peer_access", &Config::peer_access);
  compare("nccl_library", &Config::nccl_library);
  compare("node_timeout_seconds", &Config::node_timeout);
  return keys;
}

/// The daemon's parts, in the order in which they start.
class Server {
 public:
  explicit Server(Config config) : config_(std::move(config)) {
    start_metrics(!registry_.has_inherited());
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    queue_ = builder.AddCompletionQueue();
    builder.experimental().SetInterceptorCreators(calls_.count_reflection());
    grpc_ = builder
                .AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsPerConnection)
                // Or a stream's window, and so what it may send unread, grows to many MiB.
                .AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0)
                .SetMaxReceiveMessageSize(kMaxRequestBytes)
                .SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false)
                .SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false)
                .RegisterService(&service_)
                .BuildAndStart();
    if (!grpc_) fail(ErrorCode::kInternal, "the gRPC server did not start");
    grpc_->GetHealthCheckService()->SetServingStatus(v1::BufferService::service_full_name(), true);
    leases_.emplace(service_, *queue_, registry_.admission(), calls_);
  }

  ~Server() {
    using namespace std::chrono_literals;
    listener_.note_workers(registry_.count_in_use() > 0);
    registry_.shut_down();
    mend_records();
    // gRPC would wait for ever to finish a write to a client that does not read.
    const std::jthread hang_up([this](const std::stop_token& stop) {
      if (sleep_unless_stopped(stop, 200ms)) connections_.hang_up_all();
    });
    // Long enough for joining ranks to hear why. Leases never end by themselves.
    grpc_->Shutdown(std::chrono::system_clock::now() + 100ms);
  }

  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  void run(const std::function<Config()>& load_config, const UniqueFd& signals) {
    const MainLoop main_loop(registry_, signals, config_.drain,
                             {.on_ready = [this] { mark_ready(); },
                              .on_stopping = [this] { mark_draining(); },
                              .on_hang_up = [&] { reload(load_config); },
                              .every_second =
                                  [this] {
                                    mend_records();
                                    start_metrics(false);
                                  }});
    listener_.serve(
        [this](UniqueFd connection) {
          if (UniqueFd inner = connections_.add(std::move(connection)))
            grpc::AddInsecureChannelFromFd(grpc_.get(), inner.release());
        },
        tokens_, main_loop.stop());
    spdlog::info("stopping");
  }

 private:
  void start_metrics(bool must_succeed) {
    if (metrics_ || config_.metrics_address.empty()) return;
    try {
      metrics_ = serve_metrics(config_.metrics_address, platform_, registry_);
      registry_.report_problem("metrics", "");
    } catch (const Error& error) {
      if (must_succeed) throw;
      registry_.report_problem("metrics", error.what());
    }
  }

  /// If the folder was emptied, it may be another daemon's by now.
  void mend_records() {
    if (listener_.holds_lock()) registry_.mend();
  }

  void mark_ready() {
    listener_.note_workers(true);
    spdlog::info("commd {} is serving {} on the {} backend", COMMD_VERSION, config_.socket,
                 backend_name(platform_.backend()));
    notify_supervisor("READY=1");
  }

  void mark_draining() {
    service_.mark_draining();
    grpc_->GetHealthCheckService()->SetServingStatus(false);
    notify_supervisor("STOPPING=1");
  }

  void reload(const std::function<Config()>& load_config) {
    try {
      const Config next = load_config();
      check_consistency(next);
      spdlog::set_level(spdlog::level::from_str(next.log_level));
      connections_.configure(next);
      registry_.reconfigure(next);
      registry_.report_problem("config", "");
      if (const auto keys = find_fixed_changes(config_, next); !keys.empty())
        spdlog::warn("only a restart changes {}", fmt::join(keys, ", "));
      spdlog::info("SIGHUP: the config has been read again");
    } catch (const Error& error) {
      registry_.report_problem("config", "");  // So that each try is logged.
      registry_.report_problem("config",
                               fmt::format("SIGHUP: the config stays as it was: {}", error.what()));
    }
  }

  const Config config_;
  Listener listener_{config_};
  Platform& platform_ = choose_platform(config_.backend);
  Tokens tokens_;
  Registry registry_{platform_, config_, tokens_, config_.socket + ".state",
                     listener_.may_have_orphans()};
  Connections connections_{config_, registry_.descriptors()};
  Calls calls_{registry_, connections_};
  Service service_{platform_, registry_, calls_};
  std::shared_ptr<void> metrics_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> grpc_;
  std::optional<Leases> leases_;
};

}  // namespace

void serve(const std::function<Config()>& load_config, const UniqueFd& signals) {
  Config config = load_config();
  set_up_logging(config.log_format, config.log_level);
  Server(std::move(config)).run(load_config, signals);
}

}  // namespace commd::daemon
