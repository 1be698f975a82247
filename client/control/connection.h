#pragma once

#include <grpcpp/client_context.h>
#include <sys/types.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>

#include "client/process/fork_safety.h"
#include "commd/error.h"
#include "commd/v1/buffer_service.grpc.pb.h"

namespace commd::client {

/// gRPC's threads do not survive a fork, so such a process cannot connect.
bool was_forked_after_connecting();

/// No daemon answered, or it asked to be tried again. A later try may succeed.
class DaemonAway : public Error {
 public:
  explicit DaemonAway(const std::string& message) : Error(ErrorCode::kUnavailable, message) {}
};

/// One connection to the daemon. It does not reconnect.
class Connection {
 public:
  using Stub = v1::BufferService::Stub;

  /// Longer than the daemon waits for the workers in answering `Request`.
  template <class Request>
  static constexpr std::chrono::seconds kTimeout{
      std::is_same_v<Request, v1::ResetBufferRequest> ||
              std::is_same_v<Request, v1::ChangeMembersRequest>
          ? 90
          : 20};

  /// Throws kUnavailable if nothing listens at the path.
  explicit Connection(std::string socket_path);
  /// Returns when the socket is closed: a process with an open one cannot be snapshotted.
  ~Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  [[nodiscard]] const std::string& socket_path() const { return socket_path_; }
  [[nodiscard]] Stub& stub() const { return *stub_; }

  template <class Request, class Response>
  Response call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                const Request& request = {},
                std::chrono::milliseconds timeout = kTimeout<Request>) const {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + timeout);
    Response response;
    finish(context, [&] { return (stub().*method)(&context, request, &response); });
    return response;
  }

  /// For polling whether the daemon has closed its end.
  [[nodiscard]] int socket() const { return watched_.fd().get(); }

  /// Throws the Error that a failed status stands for.
  void check(const grpc::Status& status, const grpc::ClientContext& context) const;

 private:
  /// Runs `request`, and cancels it at an Interruption.
  void finish(grpc::ClientContext& context, const std::function<grpc::Status()>& request) const;

  std::string socket_path_;
  PrivateFd watched_;
  int grpc_fd_ = -1;  ///< The same socket. gRPC closes it on a thread of its own.
  ino_t inode_ = 0;
  std::unique_ptr<Stub> stub_;
};

}  // namespace commd::client
