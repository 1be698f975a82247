#include "client/control/connection.h"

#include <fcntl.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/grpcpp.h>
#include <sys/socket.h>

#include <atomic>
#include <future>
#include <mutex>
#include <thread>

#include "kernels/base/fail.h"
#include "kernels/base/interruption.h"
#include "kernels/base/text.h"
#include "proto/convert.h"
#include "proto/ipc/sockets.h"

namespace commd::client {

namespace {

constexpr std::chrono::seconds kCloseTimeout{2};

/// One more than the fork generation that started gRPC; 0 until one has.
std::atomic<unsigned> grpc_generation{0};

void require_usable_grpc() {
  static std::once_flag once;
  std::call_once(once, [] {
    grpc_init();  // Never undone: restarting gRPC for each connection is slow.
    grpc_generation = fork_generation() + 1;
  });
  if (!was_forked_after_connecting()) return;
  fail(ErrorCode::kUnavailable,
       "this process was forked from one that had connected to commd; connect only after forking, "
       "or start workers with spawn");
}

}  // namespace

bool was_forked_after_connecting() {
  return grpc_generation != 0 && grpc_generation != fork_generation() + 1;
}

Connection::Connection(std::string socket_path) : socket_path_(std::move(socket_path)) {
  UniqueFd socket = connect_to(socket_path_, SOCK_STREAM);
  require_usable_grpc();
  close_in_children(socket.get());
  UniqueFd copy(fcntl(socket.get(), F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_errno("watch the daemon's socket");
  watched_ = PrivateFd(std::move(copy));
  inode_ = socket_inode(socket.get());
  grpc_fd_ = socket.release();
  stub_ = v1::BufferService::NewStub(grpc::CreateInsecureChannelFromFd("commd", grpc_fd_));
}

Connection::~Connection() {
  stub_.reset();
  const auto deadline = std::chrono::steady_clock::now() + kCloseTimeout;
  while (socket_inode(grpc_fd_) == inode_ && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds(50));
}

void Connection::finish(grpc::ClientContext& context,
                        const std::function<grpc::Status()>& request) const {
  if (!Interruption::is_possible()) return check(request(), context);
  std::future<grpc::Status> status = std::async(std::launch::async, request);
  while (status.wait_for(Interruption::kInterval) != std::future_status::ready) {
    if (!Interruption::is_requested()) continue;
    context.TryCancel();
    Interruption::rethrow();
  }
  check(status.get(), context);
}

void Connection::check(const grpc::Status& status, const grpc::ClientContext& context) const {
  if (status.ok()) return;
  const ErrorCode code = error_code(status.error_code());
  const bool from_transport = !context.GetServerTrailingMetadata().contains(kOwnErrorKey);
  if (from_transport && (code == ErrorCode::kUnavailable || code == ErrorCode::kTimeout ||
                         status.error_code() == grpc::CANCELLED)) {
    throw DaemonAway(fmt::format("the daemon at {} did not answer: {}", quote(socket_path_),
                                 status.error_message()));
  }
  throw Error(code, status.error_message());
}

}  // namespace commd::client
