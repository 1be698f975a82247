// Each rank judges for itself whether its resize() is a growth, which needs no other rank, or a
// shrink, which waits for all. After one rank alone has grown the buffer, they can judge the same
// call differently. So growths are noted in the shared page, where they outlast the daemon, and a
// shrink that a peer has taken for a growth becomes one too.
#pragma once

#include "daemon/buffer/change.h"

namespace commd::daemon {

enum class Precedent : std::uint8_t {
  kNone,
  kPossible,  ///< The peer's growth may have been an earlier call, and then it will still come.
  kCertain,
};

// `change` is a worker's.
void note_growth(const WorkerGroup& group, const Change& change);
/// Whether any of `peers` has asked for the same sizes as a growth, after as many calls.
Precedent find_precedent(const WorkerGroup& group, const Change& change, RankSet peers);
/// For when all ranks are in step.
void forget_growths(const WorkerGroup& group);

}  // namespace commd::daemon
