#include "daemon/registry/config_check.h"

#include "daemon/auth/access.h"
#include "daemon/memory/allowance.h"
#include "daemon/spec/sizing.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "proto/convert.h"
#include "proto/ipc/segments.h"

namespace commd::daemon {
namespace {

/// Adds up the least that the buffers can take.
class Tally {
 public:
  explicit Tally(const Config& config) : config_(config) {}

  void add(const StartupBuffer& buffer) {
    const uid_t owner = buffer.owner;
    if (!config_.admin_uids.contains(owner) && ++buffers_[owner] > share_of(config_.limits.buffers))
      fail_invalid("uid {} would have more than its share of limits.buffers", owner);
    const v1::BufferSpec& spec = buffer.request.spec();
    const std::int64_t granularity =
        config_.backend == "cuda" ? 2 * kMiB : host_platform().granularity();
    const std::int64_t bytes = total_bytes(memory_use(plan_layout(spec, false, granularity)));
    const auto user = config_.users.find(owner);
    const UserRule rule = user == config_.users.end() ? UserRule() : user->second;
    if (rule.devices && rule.devices->empty()) fail_invalid("uid {} may use no device", owner);
    charge(user_bytes_[owner], bytes * spec.world_size(),
           rule.max_bytes ? rule.max_bytes : config_.limits.bytes_per_uid,
           rule.max_bytes ? "user.max_bytes" : "limits.bytes_per_uid");
    for (const std::string& device : devices_of(buffer)) {
      if (!device.empty()) require_device(config_, owner, device);
      if (config_.backend == "host") static_cast<void>(host_platform().find_device(device));
      charge(device_bytes_[device], bytes, config_.limits.bytes_per_device,
             "limits.bytes_per_device");
    }
  }

 private:
  /// Where they are not known, "" stands for the first device, which gets at least rank 0.
  [[nodiscard]] std::vector<std::string> devices_of(const StartupBuffer& buffer) const {
    const auto& named = buffer.request.device_uuids();
    if (!named.empty()) return {named.begin(), named.end()};
    if (config_.backend == "host")
      return std::vector<std::string>(buffer.request.spec().world_size(), "host");
    return std::vector<std::string>(config_.users.contains(buffer.owner) ? 0 : 1);
  }

  static void charge(std::int64_t& used, std::int64_t bytes, std::optional<std::int64_t> limit,
                     std::string_view key) {
    used += bytes;
    if (limit && used > *limit)
      fail_invalid("it brings the buffers to {}, but {} is {}", human_bytes(used), key,
                   human_bytes(*limit));
  }

  const Config& config_;
  std::map<uid_t, std::int64_t> buffers_;
  std::map<uid_t, std::int64_t> user_bytes_;
  std::map<std::string, std::int64_t> device_bytes_;
};

}  // namespace

void check_consistency(const Config& config) {
  if (std::ssize(config.buffers) > config.limits.buffers) {
    fail_invalid("the config has {} buffers, but limits.buffers is {}", config.buffers.size(),
                 config.limits.buffers);
  }
  Tally tally(config);
  for (const auto& [key, buffer] : config.buffers) {
    try {
      tally.add(buffer);
    } catch (const Error& error) {
      fail_invalid("the config's {}", key.with_context(error).what());
    }
  }
}

}  // namespace commd::daemon
