// Which devices a buffer's ranks are on, and what follows for how its operations run.
#pragma once

#include "daemon/buffer/services.h"
#include "daemon/spec/launch_choice.h"

namespace commd::daemon {

/// Each rank's device, or kNoDevice for one that has no memory.
std::vector<int> devices_of(const Platform& platform, const v1::Record& record);

/// For an operator's buffer. By default rank r gets the owner's r-th device, or all share its only
/// one.
void place_ranks(const Services& services, const v1::CreateBufferRequest& request,
                 v1::Record& record);

/// Marks a record whose GPUs lack peer access. Returns why NCCL must relay the buffer, or nothing.
std::string decide_relay(Services& services, v1::Record& record);

/// choose_launch(), for the record's devices.
LaunchChoice choose_launch(const Platform& platform, const v1::Record& record, v1::Launch requested,
                           std::span<const Join> joins);

}  // namespace commd::daemon
