// Which devices a buffer's ranks are on, and what follows for how its operations run.
#pragma once

#include "daemon/buffer/services.h"
#include "daemon/spec/launch_choice.h"

namespace commd::daemon {

/// Each rank's device, or kNoDevice for one that has no memory.
std::vector<int> devices_of(const Platform& platform, const v1::Record& record);

/// The same, from a group's joins.
std::vector<int> devices_of(const Platform& platform, std::span<const Join> joins);

/// For an operator's buffer. By default rank r gets the owner's r-th device, or all share its only
/// one.
void place_ranks(const Services& services, const v1::CreateBufferRequest& request,
                 v1::Record& record);

/// Tests peer access among the devices, if the config says so. It releases the lock meanwhile.
void try_peer_access(Services& services, Lock& lock, const std::vector<int>& devices,
                     std::span<const Join> joins);

/// Why the ranks' GPUs may not use each other's memory. Empty if they may.
std::string find_peer_gap(const Services& services, std::span<const int> devices,
                          std::span<const Join> joins);

/// Marks a record whose GPUs lack peer access. Returns why NCCL must relay the buffer, or nothing.
/// Throws, with that reason, if it cannot. `joins` are those of its group, if it has one.
std::string decide_relay(Services& services, v1::Record& record, std::span<const Join> joins = {});

/// choose_launch(), for the record's devices.
LaunchChoice choose_launch(const Platform& platform, const v1::Record& record, v1::Launch requested,
                           std::span<const Join> joins);

}  // namespace commd::daemon
