#include "daemon/auth/access.h"

#include <fmt/format.h>
#include <sys/socket.h>

#include <algorithm>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::daemon {

Caller Caller::of_socket(int fd) {
  ucred credentials{};
  socklen_t length = sizeof credentials;
  if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &length) != 0) {
    fail_errno("tell who is calling");
  }
  return {credentials.uid, credentials.pid};
}

std::string Caller::label() const {
  return pid == 0 ? fmt::format("uid {}", uid) : fmt::format("uid {} (pid {})", uid, pid);
}

bool may_use(const Config& config, Caller caller, uid_t owner, const v1::BufferSpec& spec) {
  return caller.uid == owner || config.admin_uids.contains(caller.uid) ||
         std::ranges::count(spec.allowed_uids(), caller.uid) > 0;
}

bool may_use_device(const Config& config, uid_t uid, const std::string& uuid) {
  const auto user = config.users.find(uid);
  if (user == config.users.end()) return true;
  const auto& devices = user->second.devices;
  return !devices || std::ranges::count(*devices, uuid) > 0;
}

void require_use(const Config& config, Caller caller, const v1::Record& record) {
  if (may_use(config, caller, record)) return;
  fail(ErrorCode::kPermissionDenied,
       "the name is another user's; use another name or COMMD_NAMESPACE, or have uid {} put in "
       "its allowed_uids",
       caller.uid);
}

void require_device(const Config& config, uid_t uid, const std::string& uuid) {
  if (may_use_device(config, uid, uuid)) return;
  const auto devices = config.users.at(uid).devices.value_or(std::vector<std::string>());
  fail(ErrorCode::kPermissionDenied, "uid {} may not use device {}; the config gives it [{}]", uid,
       quote(uuid), fmt::join(devices, ", "));
}

}  // namespace commd::daemon
