#include "daemon/server/calls.h"

#include <spdlog/spdlog.h>

#include <charconv>

#include "proto/convert.h"

namespace commd::daemon {
namespace {

namespace rpc = grpc::experimental;

class ReflectionCounter final : public rpc::ServerInterceptorFactoryInterface {
 public:
  explicit ReflectionCounter(Calls& calls) : calls_(calls) {}

  rpc::Interceptor* CreateServerInterceptor(rpc::ServerRpcInfo* call) override {
    if (!std::string_view(call->method()).starts_with("/grpc.reflection.")) return nullptr;
    return new Counted(calls_, *call->server_context());
  }

 private:
  /// It lasts as long as the call.
  class Counted final : public rpc::Interceptor {
   public:
    Counted(Calls& calls, grpc::ServerContextBase& context) : calls_(calls), context_(context) {}

    void Intercept(rpc::InterceptorBatchMethods* methods) override {
      if (methods->QueryInterceptionHookPoint(
              rpc::InterceptionHookPoints::POST_RECV_INITIAL_METADATA)) {
        try {
          thread_ = calls_.hold_thread(calls_.identify(context_));
        } catch (const Error&) {
          context_.TryCancel();
        }
      }
      methods->Proceed();
    }

   private:
    Calls& calls_;
    grpc::ServerContextBase& context_;
    Allowance::Hold thread_;
  };

  Calls& calls_;
};

}  // namespace

std::vector<std::unique_ptr<rpc::ServerInterceptorFactoryInterface>> Calls::count_reflection() {
  std::vector<std::unique_ptr<rpc::ServerInterceptorFactoryInterface>> factories;
  factories.push_back(std::make_unique<ReflectionCounter>(*this));
  return factories;
}

Connections::Peer Calls::identify(const grpc::ServerContextBase& context, bool is_change) {
  // gRPC names a connection that it was handed "fd:N".
  constexpr std::string_view kPrefix = "fd:";
  const std::string peer = context.peer();
  int fd = -1;
  if (peer.starts_with(kPrefix))
    std::from_chars(&peer[kPrefix.size()], peer.data() + peer.size(), fd);
  return connections_.identify(fd, is_change);
}

Allowance::Hold Calls::hold_thread(const Connections::Peer& peer) {
  threads_.require(peer.caller.uid, 1, peer.is_admin);
  return threads_.hold(peer.caller.uid, 1);
}

grpc::Status Calls::refuse(grpc::ServerContext& context, bool may_try_again) {
  try {
    throw;
  } catch (const Error& error) {
    if (may_try_again || (registry_.is_stopping() && error.code() == ErrorCode::kUnavailable))
      return {grpc::UNAVAILABLE, error.what()};
    context.AddTrailingMetadata(kOwnErrorKey, "1");
    return {status_code(error.code()), error.what()};
  } catch (const std::exception& error) {
    spdlog::error("a request failed: {}", error.what());
    return {grpc::INTERNAL, error.what()};
  }
}

}  // namespace commd::daemon
