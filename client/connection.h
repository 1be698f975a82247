#pragma once

#include <grpcpp/client_context.h>

#include <chrono>
#include <memory>
#include <string>
#include <type_traits>

#include "client/fork_safety.h"
#include "commd/v1/buffer_service.grpc.pb.h"

namespace commd::client {

/// gRPC's threads do not survive a fork, so such a process cannot connect.
bool was_forked_after_connecting();

/// One connection to the daemon. It does not reconnect.
class Connection {
 public:
  using Stub = v1::BufferService::Stub;

  /// Longer than the daemon waits for the workers in answering `Request`.
  template <class Request>
  static constexpr std::chrono::seconds kPatience{
      std::is_same_v<Request, v1::ResetBufferRequest> ||
              std::is_same_v<Request, v1::ChangeMembersRequest>
          ? 90
          : 20};

  /// Throws kUnavailable if nothing listens at the path.
  explicit Connection(std::string socket_path);

  [[nodiscard]] const std::string& socket_path() const { return socket_path_; }
  [[nodiscard]] Stub& stub() const { return *stub_; }

  template <class Request, class Response>
  Response call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                const Request& request = {},
                std::chrono::milliseconds patience = kPatience<Request>) const {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + patience);
    Response response;
    check((stub().*method)(&context, request, &response), context);
    return response;
  }

  /// Whether the daemon has closed its end. This asks the kernel, not gRPC.
  [[nodiscard]] bool has_hung_up() const;

  /// Throws the Error that a failed status stands for.
  void check(const grpc::Status& status, const grpc::ClientContext& context) const;

 private:
  std::string socket_path_;
  PrivateFd watched_;
  std::unique_ptr<Stub> stub_;
};

}  // namespace commd::client
