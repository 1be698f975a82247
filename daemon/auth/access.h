// Who may do what.
#pragma once

#include <string>

#include "commd/v1/record.pb.h"
#include "daemon/auth/caller.h"
#include "daemon/config/config.h"

namespace commd::daemon {

/// Whether `caller` may see, join and change a buffer.
bool may_use(const Config& config, Caller caller, uid_t owner, const v1::BufferSpec& spec);

inline bool may_use(const Config& config, Caller caller, const v1::Record& record) {
  return may_use(config, caller, record.owner_uid(), record.spec());
}

bool may_use_device(const Config& config, uid_t uid, const std::string& uuid);

// These throw kPermissionDenied.
void require_use(const Config& config, Caller caller, const v1::Record& record);
void require_device(const Config& config, uid_t uid, const std::string& uuid);

}  // namespace commd::daemon
