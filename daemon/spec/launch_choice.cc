#include "daemon/spec/launch_choice.h"

#include <algorithm>

#include "kernels/base/fail.h"
#include "proto/platform/platform.h"

namespace commd::daemon {
namespace {

/// Says which rank's worker does not see another's GPU; empty if all see all.
std::string find_hidden_gpu(std::span<const int> ranks, std::span<const Join> joins) {
  for (const int rank : ranks) {
    const v1::Device& own = joins[rank].device();
    for (const int peer : ranks) {
      const std::string& uuid = joins[peer].device().uuid();
      if (uuid == own.uuid() || std::ranges::count(own.peer_uuids(), uuid) > 0) continue;
      return fmt::format("rank {} does not see the GPU of rank {} ({})", rank, peer, uuid);
    }
  }
  return "";
}

std::vector<int> members_among(std::span<const v1::Device> devices) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(devices); ++rank) {
    if (!devices[rank].uuid().empty()) ranks.push_back(rank);
  }
  return ranks;
}

GpuShare common_share(std::span<const int> ranks, std::span<const Join> joins,
                      std::span<const v1::Device> devices) {
  GpuShare share{.sm_count = devices[ranks.front()].sm_count()};
  for (const int rank : ranks) {
    const v1::Device& device = devices[rank];
    if (device.compute_capability() < kOldestArchitecture) {
      fail(ErrorCode::kUnavailable, "{} is sm_{}, and commd needs sm_{} or later", device.uuid(),
           device.compute_capability(), kOldestArchitecture);
    }
    // MPS can show a worker fewer SMs than the GPU has.
    share.sm_count =
        std::min({share.sm_count, device.sm_count(), std::max(joins[rank].device().sm_count(), 1)});
    const auto sharers = std::ranges::count(devices, device.uuid(), &v1::Device::uuid);
    share.ranks_per_gpu = std::max(share.ranks_per_gpu, static_cast<int>(sharers));
  }
  return share;
}

}  // namespace

LaunchChoice choose_launch(v1::Backend backend, v1::Launch requested, std::span<const Join> joins,
                           std::span<const v1::Device> devices, LaunchNeeds needs) {
  LaunchChoice choice{.launch = requested, .reason = "it was asked for"};
  const auto settle = [&](bool condition, v1::Launch launch, const std::string& reason) {
    if (choice.launch != v1::LAUNCH_UNSPECIFIED || !condition) return;
    choice.launch = launch;
    choice.reason = reason;
  };
  settle(needs.relayed, v1::LAUNCH_DAEMON, "the daemons run NCCL");
  if (backend == v1::BACKEND_HOST) {
    settle(true, v1::LAUNCH_DAEMON, "the hand-off is cheap on the host backend");
    return choice;
  }

  const std::vector<int> ranks = members_among(devices);
  const std::string hidden = find_hidden_gpu(ranks, joins);
  const bool cannot_map = !hidden.empty() && std::ranges::any_of(joins, &Join::cannot_import);
  const std::string worker_gap = hidden + ", and the driver would not map that GPU's memory";
  if (cannot_map && requested == v1::LAUNCH_INLINE) {
    fail(ErrorCode::kUnavailable, "{}; show every worker all GPUs, or use daemon launch",
         worker_gap);
  }
  if (cannot_map && needs.shared_arenas) {
    fail(ErrorCode::kUnavailable, "{}; for shared arenas, show every worker all GPUs", worker_gap);
  }

  choice.share = common_share(ranks, joins, devices);
  // Captured grids must leave room for the ranks that may come.
  if (needs.few_gpus || choice.share.ranks_per_gpu > 1)
    choice.share.ranks_per_gpu += static_cast<int>(devices.size() - ranks.size());
  const bool workers_mps =
      std::ranges::all_of(ranks, [&](int rank) { return joins[rank].device().mps(); });
  const bool taking_turns = choice.share.ranks_per_gpu > 1 && !workers_mps;
  choice.concurrent =
      workers_mps && std::ranges::all_of(ranks, [&](int rank) { return devices[rank].mps(); });
  settle(cannot_map, v1::LAUNCH_DAEMON, worker_gap);
  settle(taking_turns, v1::LAUNCH_DAEMON, "ranks share a GPU without MPS");
  settle(true, v1::LAUNCH_INLINE, "it is the faster, with no hand-off");
  choice.is_tentative =
      !hidden.empty() && (choice.launch == v1::LAUNCH_INLINE || needs.shared_arenas);

  if (choice.launch == v1::LAUNCH_INLINE && taking_turns) {
    choice.warning =
        "ranks share a GPU without MPS; from separate processes, each operation will take "
        "milliseconds";
  } else if (choice.launch == v1::LAUNCH_DAEMON && !choice.concurrent) {
    choice.warning =
        "daemon launch without MPS switches GPU contexts, which adds 0.3 ms or more to each "
        "operation";
  } else if (choice.launch == v1::LAUNCH_DAEMON) {
    choice.share.reserved_sms = choice.share.ranks_per_gpu;
  }
  return choice;
}

}  // namespace commd::daemon
