#include "daemon/memory/peer_access.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <set>

#include "daemon/memory/peer_probe.h"
#include "daemon/memory/storage.h"
#include "kernels/base/text.h"
#include "proto/ipc/child.h"

namespace commd::daemon {
namespace {

/// Enough for the driver to open 16 GPUs and compile the kernel.
constexpr std::chrono::seconds kProbeTimeout{60};
/// An engine joins several buffers in a row, and an operator may mend the machine later.
constexpr std::chrono::seconds kFailureLife{60};

std::set<int> distinct(std::span<const int> devices) {
  std::set<int> gpus(devices.begin(), devices.end());
  gpus.erase(kNoDevice);
  return gpus;
}

/// Names the first two ranks for whose GPUs `is_gap` is true.
template <class IsGap>
std::string first_gap(const Platform& platform, std::span<const int> devices, IsGap is_gap) {
  for (int rank = 0; rank < std::ssize(devices); ++rank) {
    for (int peer = 0; peer < std::ssize(devices); ++peer) {
      const int user = devices[rank];
      const int owner = devices[peer];
      if (user == owner || user == kNoDevice || owner == kNoDevice || !is_gap(user, owner))
        continue;
      return fmt::format("rank {} ({}) cannot reach the GPU of rank {} ({})", rank,
                         platform.devices().at(user).uuid(), peer,
                         platform.devices().at(owner).uuid());
    }
  }
  return "";
}

}  // namespace

bool spans_gpus(std::span<const int> devices) { return distinct(devices).size() > 1; }

void PeerAccess::try_pairs(std::span<const int> devices, const std::atomic<bool>& stopping) {
  const auto needs_probe = [&] {
    const std::lock_guard lock(mutex_);
    return !first_gap(platform_, devices, [&](int user, int owner) {
              const auto found = findings_.find({user, owner});
              return found == findings_.end() || found->second.expires <= Clock::now();
            }).empty();
  };
  if (!find_claimed_gap(devices).empty() || !needs_probe()) return;
  const std::lock_guard one_at_a_time(probing_);
  if (!needs_probe()) return;

  const std::set<int> gpus = distinct(devices);
  std::vector<std::string> arguments{"commd", kProbeCommand};
  for (const int gpu : gpus) arguments.push_back(std::to_string(gpu));
  const Clock::time_point start = Clock::now();
  const std::string lines =
      Child(arguments).finish([&] { return stopping || Clock::now() > start + kProbeTimeout; });
  const bool has_begun = lines.starts_with(kProbeBegun);
  if (!has_begun) {
    spdlog::warn(
        "peer access could not be tried, so the driver is trusted: {}",
        lines.empty() ? "the GPUs did not open in time" : plain(lines.substr(0, lines.find('\n'))));
  }

  const std::lock_guard lock(mutex_);
  for (const int user : gpus) {
    for (const int owner : gpus) {
      const bool passed =
          lines.find(fmt::format("{} {} {}\n", kProbePassed, user, owner)) != std::string::npos;
      findings_[{user, owner}] = {has_begun && !passed,
                                  passed ? Clock::time_point::max() : Clock::now() + kFailureLife};
    }
  }
  if (has_begun) {
    spdlog::info("tried peer access among {} GPUs in {:.1f} s", gpus.size(),
                 std::chrono::duration<double>(Clock::now() - start).count());
  }
}

std::string PeerAccess::find_claimed_gap(std::span<const int> devices) const {
  return first_gap(platform_, devices, [&](int user, int owner) {
    return std::ranges::count(platform_.devices().at(user).peer_uuids(),
                              platform_.devices().at(owner).uuid()) == 0;
  });
}

std::string PeerAccess::find_gap(std::span<const int> devices) const {
  if (const std::string gap = find_claimed_gap(devices); !gap.empty())
    return gap + ": they have no peer access";
  const std::lock_guard lock(mutex_);
  const std::string gap = first_gap(platform_, devices, [&](int user, int owner) {
    const auto found = findings_.find({user, owner});
    return found != findings_.end() && found->second.is_lost;
  });
  if (gap.empty()) return "";
  return gap +
         ": the driver allows peer access, but a test pattern did not arrive; the likely cause is "
         "PCIe ACS, "
         "or an IOMMU that is not in passthrough mode";
}

}  // namespace commd::daemon
