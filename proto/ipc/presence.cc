#include "proto/ipc/presence.h"

#include <fcntl.h>
#include <fmt/core.h>

namespace commd {
namespace {

flock lock_of(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

}  // namespace

UniqueFd announce_presence(const UniqueFd& page_fd, SharedPage& page, int rank) {
  // A lock belongs to an open file, and the one that was passed is every process's.
  UniqueFd own(open(fmt::format("/proc/self/fd/{}", page_fd.get()).c_str(), O_RDWR | O_CLOEXEC));
  flock lock = lock_of(rank);
  flock seen = lock;
  // Some sandboxes reopen the same file, or accept such locks and show none.
  const bool works = own && fcntl(own.get(), F_OFD_SETLK, &lock) == 0 &&
                     fcntl(page_fd.get(), F_OFD_GETLK, &seen) == 0 && seen.l_type != F_UNLCK;
  if (!works) {
    std::atomic_ref(page.announced) &= ~only(rank);
    return {};
  }
  std::atomic_ref(page.announced) |= only(rank);
  return own;
}

bool is_present(int page_fd, int rank) {
  flock lock = lock_of(rank);
  return fcntl(page_fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

RankSet find_dead(int page_fd, const SharedPage& page, RankSet ranks) {
  RankSet dead = 0;
  ranks &= load_sys(page.announced);
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    flock lock = lock_of(rank);
    if (includes(ranks, rank) && fcntl(page_fd, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK)
      dead |= only(rank);
  }
  // Read last, since a rank departs before it drops its lock.
  return dead & ~load_sys(page.status.departed);
}

}  // namespace commd
