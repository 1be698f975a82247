#include "daemon/memory/quota_tracker.h"

#include <algorithm>

#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::daemon {
namespace {

void require_within(std::optional<std::int64_t> limit, std::int64_t used, std::int64_t wanted,
                    const std::string& holder, std::string_view key) {
  if (wanted <= 0 || !limit || wanted <= *limit - used) return;
  fail(ErrorCode::kOutOfMemory,
       "no room for {} more: {} has {} in use, and its limit is {}; free a buffer or raise {}",
       human_bytes(wanted), holder, human_bytes(used), human_bytes(*limit), key);
}

std::vector<int> without_gaps(std::span<const int> devices) {
  std::vector<int> kept(devices.begin(), devices.end());
  std::erase(kept, kNoDevice);
  return kept;
}

}  // namespace

QuotaTracker::QuotaTracker(const Platform& platform, const Config& config)
    : platform_(platform), config_(config), uses_(platform.devices().size()) {}

std::vector<v1::DeviceUse> QuotaTracker::uses() const {
  std::vector<v1::DeviceUse> uses = uses_;
  if (const auto limit = config_.limits.bytes_per_device) {
    for (v1::DeviceUse& use : uses) use.set_limit_bytes(*limit);
  }
  return uses;
}

void QuotaTracker::require_room(uid_t uid, std::span<const int> of_ranks,
                                std::int64_t rank_bytes) const {
  const std::vector<int> devices = without_gaps(of_ranks);
  for (const int device : devices) {
    require_within(config_.limits.bytes_per_device, uses_.at(device).used_bytes(),
                   rank_bytes * std::ranges::count(devices, device),
                   "device " + platform_.devices().at(device).uuid(), "limits.bytes_per_device");
  }
  const std::optional<std::int64_t> own = own_limit(uid);
  const auto used = user_bytes_.find(uid);
  require_within(own ? own : config_.limits.bytes_per_uid,
                 used == user_bytes_.end() ? 0 : used->second, rank_bytes * std::ssize(devices),
                 fmt::format("uid {}", uid), own ? "user.max_bytes" : "limits.bytes_per_uid");
  const std::int64_t wanted = rank_bytes * std::ssize(devices);
  const std::int64_t promised = uses_.front().used_bytes();
  if (const auto room = platform_.promisable_bytes(promised + wanted);
      wanted > 0 && room && wanted > *room - promised) {
    fail(ErrorCode::kOutOfMemory,
         "no room for {} more: the host has {} available, of which buffers were promised {}; free "
         "one, or lower max_tokens or arena_bytes",
         human_bytes(wanted), human_bytes(*room), human_bytes(promised));
  }
}

std::optional<std::int64_t> QuotaTracker::own_limit(uid_t uid) const {
  const auto user = config_.users.find(uid);
  return user == config_.users.end() ? std::nullopt : user->second.max_bytes;
}

std::vector<QuotaTracker::UserUse> QuotaTracker::user_uses() const {
  std::vector<UserUse> uses;
  for (const auto& [uid, bytes] : user_bytes_) {
    const std::optional<std::int64_t> own = own_limit(uid);
    uses.push_back({uid, bytes, own ? own : config_.limits.bytes_per_uid});
  }
  return uses;
}

QuotaTracker::Charge QuotaTracker::charge(uid_t uid, std::span<const int> devices,
                                          std::int64_t rank_bytes, bool pinned) {
  const auto add = [this, uid, pinned, devices = without_gaps(devices)](std::int64_t bytes) {
    for (const int device : devices) {
      v1::DeviceUse& use = uses_.at(device);
      use.set_used_bytes(use.used_bytes() + bytes);
      if (pinned) use.set_pinned_bytes(use.pinned_bytes() + bytes);
    }
    user_bytes_[uid] += bytes * std::ssize(devices);
    if (user_bytes_[uid] == 0) user_bytes_.erase(uid);
  };
  add(rank_bytes);
  return {this, [add, rank_bytes](void*) { add(-rank_bytes); }};
}

}  // namespace commd::daemon
