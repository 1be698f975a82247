#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "commd/v1/buffer_service.pb.h"
#include "daemon/spec/requests.h"
#include "proto/platform/nccl.h"

namespace commd::daemon {

struct Limits {
  std::int64_t buffers = 4096;
  std::int64_t connections_per_uid = 4096;
  std::optional<std::int64_t> bytes_per_device;
  std::optional<std::int64_t> bytes_per_uid;
};

struct UserRule {
  std::optional<std::vector<std::string>> devices;  ///< Unset means all.
  std::optional<std::int64_t> max_bytes;            ///< In place of Limits::bytes_per_uid.
};

struct StartupBuffer {
  v1::CreateBufferRequest request;
  uid_t owner = geteuid();
};

struct Config {
  std::string socket;  ///< Empty means the default.
  mode_t socket_mode = 0660;
  std::optional<gid_t> socket_group;
  std::string backend = "auto";
  std::string metrics_address;
  std::string log_format = "text";
  std::string log_level = "info";
  /// How long a buffer that workers made outlives the loss of the last one.
  std::chrono::milliseconds grace = std::chrono::seconds(30);
  /// How long workers are served after SIGTERM. Kubernetes kills after 30 s by default.
  std::chrono::milliseconds drain = std::chrono::seconds(25);
  /// How long a small all-reduce's kernel waits on the GPU for the next post.
  std::chrono::microseconds linger{250};
  std::string peer_access = "try";  ///< Or "trust" the driver, or "off".
  std::string nccl_library = nccl::kDefaultLibrary;
  /// How long another node's daemon may be silent.
  std::chrono::milliseconds node_timeout = std::chrono::seconds(10);
  std::set<uid_t> admin_uids{0, geteuid()};
  Limits limits;
  std::map<uid_t, UserRule> users;
  std::map<Key, StartupBuffer> buffers;
};

/// Throws kInvalidArgument, naming the file, the line and the key.
Config read_config(const std::string& path);

/// Throws kInvalidArgument unless `address` is HOST:PORT.
void check_metrics_address(std::string_view address);

}  // namespace commd::daemon
