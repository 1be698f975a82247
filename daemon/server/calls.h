#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_interceptor.h>

#include <functional>

#include "daemon/memory/allowance.h"
#include "daemon/registry/registry.h"
#include "daemon/server/connections.h"

namespace commd::daemon {

/// What the handling of every gRPC call begins and ends with. Thread-safe.
class Calls {
 public:
  Calls(Registry& registry, Connections& connections)
      : registry_(registry), connections_(connections) {}

  /// Throws if the caller may make no call.
  Connections::Peer identify(const grpc::ServerContextBase& context, bool is_change = false);
  /// For a call that may wait, and so keep its thread. Throws if its user has too many.
  Allowance::Hold hold_thread(const Connections::Peer& peer);
  /// The one place where an exception becomes a status. For one that is being handled. With
  /// `may_try_again`, the client takes it as it takes a daemon that is away.
  grpc::Status refuse(grpc::ServerContext& context, bool may_try_again = false);
  /// gRPC serves reflection itself, with a thread for each stream. These hold one for it, or end
  /// it.
  std::vector<std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface>>
  count_reflection();

 private:
  Registry& registry_;
  Connections& connections_;
  Allowance threads_{"threads", "let calls that wait finish, or raise its limit on processes",
                     threads_for_clients};
};

}  // namespace commd::daemon
