// Whether a rank's process is alive, for when no lease can tell: while there is no daemon, and
// until the rank has found the next one. A worker holds a lock on its own byte of the shared page's
// file, which the kernel drops when the process ends but not when it is stopped.
#pragma once

#include "kernels/base/unique_fd.h"
#include "proto/ipc/shared_page.h"

namespace commd {

/// The rank is present until the result is closed. That is empty where /proc or such locks are
/// missing, and the rank is then never taken for dead.
UniqueFd announce_presence(const UniqueFd& page_fd, SharedPage& page, int rank);

/// Whether a worker is known to have `rank` open still.
bool is_present(int page_fd, int rank);

/// Those of `ranks` that died without closing the buffer.
RankSet find_dead(int page_fd, const SharedPage& page, RankSet ranks);

}  // namespace commd
