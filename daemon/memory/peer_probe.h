// A process that moves a pattern between GPUs, and prints what arrived.
//
// It is a process because a context takes 530 MiB of its GPU until its process ends, and because a
// fault would end the daemon.
#pragma once

#include <span>
#include <string>

namespace commd::daemon {

/// commd starts itself with this as its first argument, and then the ordinals of some GPUs.
inline constexpr const char* kProbeCommand = "--probe-peers";

// Its lines. It prints kProbeBegun once its GPUs are open, or else why they are not. Then it prints
// kProbePassed and two ordinals for each GPU that has read and written another's memory.
inline constexpr const char* kProbeBegun = "begun";
inline constexpr const char* kProbePassed = "passed";

int peer_probe_main(std::span<char*> ordinals);

}  // namespace commd::daemon
