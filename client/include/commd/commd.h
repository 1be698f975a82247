// The C++ client. Every failure is a commd::Error.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "commd/all_reduce.h"
#include "commd/buffer.h"
#include "commd/moe.h"
#include "commd/router.h"

namespace commd {

struct ClientOptions {
  std::string socket{};      ///< COMMD_SOCKET: /run/commd/commd.sock.
  std::string name_space{};  ///< COMMD_NAMESPACE: default.
  /// How long to wait for a daemon that is starting, here and at each join. 0 tries once. The
  /// default is COMMD_JOIN_TIMEOUT if that is set, or else 30.
  std::optional<double> wait_s{};
  /// Called now and then while the daemon is awaited. It may throw to end it.
  std::function<void()> while_waiting{};
};

/// A daemon's address. Buffers do not depend on the Client that made them.
class COMMD_API Client {
 public:
  /// Throws kUnavailable if no daemon answers in time, or kPermissionDenied if this user may not
  /// use the socket.
  explicit Client(ClientOptions options = {});

  [[nodiscard]] Backend backend() const { return backend_; }
  /// With the defaults filled in.
  [[nodiscard]] const ClientOptions& options() const { return options_; }

  // These create or join a buffer, and wait for all of its ranks. They all succeed or all throw:
  // kMismatch if their specs differ, kTimeout if one does not come, or kOutOfMemory. A rank that is
  // taken, or another job's name, is kConflict.
  //
  // In place of a rank that a running group has lost, they wait for that group's reset.
  [[nodiscard]] AllReduceBuffer all_reduce_buffer(const std::string& name,
                                                  const AllReduceSpec& spec,
                                                  const JoinOptions& options) const;
  [[nodiscard]] MoeBuffer moe_buffer(const std::string& name, const MoeSpec& spec,
                                     const JoinOptions& options) const;

  /// For a buffer that spans `nodes`, from the client of rank 0. It serves one join or reset,
  /// within 10 minutes. Throws kUnavailable without NCCL, or kOutOfMemory if this user has 16
  /// unused tokens.
  [[nodiscard]] std::string make_join_token(int nodes) const;
  /// Tells the daemon that is running now from any other. `wait_s` overrides the option, and must
  /// be above 0. Throws kUnavailable if no daemon answers in time.
  [[nodiscard]] std::uint64_t daemon_id(std::optional<double> wait_s = {}) const;

  /// True if the buffer existed. Throws kConflict if it has workers, unless `force` fails them.
  bool destroy(const std::string& name, bool force = false) const;

 private:
  ClientOptions options_;
  Backend backend_ = Backend::kHost;
};

}  // namespace commd
