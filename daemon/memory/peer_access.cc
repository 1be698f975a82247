#include "daemon/memory/peer_access.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <set>
#include <sstream>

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
  const auto is_late = [&] { return Clock::now() > start + kProbeTimeout; };
  std::istringstream lines(Child(arguments).finish([&] { return stopping || is_late(); }));
  std::map<Pair, std::string> results;
  std::string last_words = "the GPUs did not open";
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    Pair pair;
    if (words >> pair.first >> pair.second >> std::ws) {
      std::getline(words, results[pair]);
    } else {
      last_words = line;
    }
  }
  const bool has_hung = last_words == kProbeBegun && is_late();
  if (results.size() < gpus.size() * (gpus.size() - 1) && !has_hung) {
    spdlog::warn("peer access could not be tried, so the driver is trusted: {}",
                 last_words == kProbeBegun ? "its process died" : plain(last_words));
  } else {
    spdlog::info("tried peer access among {} GPUs in {:.1f} s", gpus.size(),
                 std::chrono::duration<double>(Clock::now() - start).count());
  }

  const std::lock_guard lock(mutex_);
  for (const int user : gpus) {
    for (const int owner : gpus) {
      const std::string& result =
          results.try_emplace({user, owner}, has_hung ? "a test of it did not end" : "")
              .first->second;
      Finding& finding = findings_[{user, owner}];
      if (result == kProbePassed) finding = {"", Clock::time_point::max()};
      if (finding.expires != Clock::time_point::max())
        finding = {plain(result), Clock::now() + kFailureLife};
    }
  }
}

std::string PeerAccess::find_claimed_gap(std::span<const int> devices) const {
  const std::string gap = first_gap(platform_, devices, [&](int user, int owner) {
    return std::ranges::count(platform_.devices().at(user).peer_uuids(),
                              platform_.devices().at(owner).uuid()) == 0;
  });
  return gap.empty() ? "" : gap + ": they have no peer access";
}

std::string PeerAccess::find_gap(std::span<const int> devices) const {
  if (std::string gap = find_claimed_gap(devices); !gap.empty()) return gap;
  const std::lock_guard lock(mutex_);
  std::string failure;
  const std::string gap = first_gap(platform_, devices, [&](int user, int owner) {
    if (const auto found = findings_.find({user, owner}); found != findings_.end())
      failure = found->second.failure;
    return !failure.empty();
  });
  return gap.empty() ? "" : gap + ": the driver allows peer access, but " + failure;
}

}  // namespace commd::daemon
