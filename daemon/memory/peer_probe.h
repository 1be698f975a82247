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

// It prints kProbeBegun once its GPUs are open. Then it prints a line for each GPU that has tried
// another's memory: their ordinals, and kProbePassed or what went wrong. Any other line says why it
// could not go on.
inline constexpr const char* kProbeBegun = "begun";
inline constexpr const char* kProbePassed = "passed";

int peer_probe_main(std::span<char*> ordinals);

}  // namespace commd::daemon
