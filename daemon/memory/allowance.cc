#include "daemon/memory/allowance.h"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>

#include "kernels/base/fail.h"

namespace commd::daemon {
namespace {

std::int64_t soft_limit(int resource, std::int64_t most) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return static_cast<std::int64_t>(std::min<rlim_t>(limit.rlim_cur, most));
}

std::int64_t less_reserve(std::int64_t limit) {
  constexpr std::int64_t kLeast = 24;
  constexpr std::int64_t kMost = 2048;
  return std::max<std::int64_t>(limit - std::clamp(limit / 4, kLeast, kMost), 0);
}

}  // namespace

void Allowance::require(uid_t uid, std::int64_t count, bool exceed_share) const {
  if (count <= 0) return;
  const std::int64_t limit = limit_();
  const std::lock_guard lock(mutex_);
  const auto found = held_.find(uid);
  const std::int64_t held = found == held_.end() ? 0 : found->second;
  if (!exceed_share && held + count > share_of(limit)) {
    fail(ErrorCode::kOutOfMemory,
         "uid {} needs {} more of the daemon's {}, but has {}, and one user may have {}; {}", uid,
         count, name_, held, share_of(limit), advice_);
  }
  if (total_ + count > limit) {
    fail(ErrorCode::kOutOfMemory,
         "it needs {} more of the daemon's {}, but {} of {} are in use; {}", count, name_, total_,
         limit, advice_);
  }
}

Allowance::Hold Allowance::hold(uid_t uid, std::int64_t count) {
  const auto add = [this, uid](std::int64_t more) {
    const std::lock_guard lock(mutex_);
    total_ += more;
    held_[uid] += more;
    if (held_[uid] == 0) held_.erase(uid);
  };
  add(count);
  return {this, [add, count](void*) { add(-count); }};
}

std::int64_t descriptors_for_clients() { return less_reserve(soft_limit(RLIMIT_NOFILE, 1 << 30)); }

std::int64_t threads_for_clients() {
  constexpr std::int64_t kMost = 10'000;
  static const std::int64_t of_cgroup = [] {
    std::int64_t most = 0;
    return std::ifstream("/sys/fs/cgroup/pids.max") >> most ? most : kMost;
  }();
  return less_reserve(soft_limit(RLIMIT_NPROC, std::min(of_cgroup, kMost)));
}

}  // namespace commd::daemon
