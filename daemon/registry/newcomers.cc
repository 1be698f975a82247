#include "daemon/registry/newcomers.h"

#include <spdlog/spdlog.h>

#include "daemon/buffer/placement.h"
#include "kernels/core/names.h"
#include "proto/convert.h"
#include "proto/ipc/presence.h"

namespace commd::daemon {
namespace {

/// How many of the group's workers, and of those that wait for it, use the GPU.
int count_sharers(const WorkerGroup& group, const std::string& uuid) {
  const auto shares = [&](const std::shared_ptr<Worker>& worker) {
    return worker && worker->join.device().uuid() == uuid;
  };
  return static_cast<int>(std::ranges::count_if(group.workers(), shares) +
                          std::ranges::count_if(group.replacements, shares));
}

/// The devices of the group's workers and of those that wait for it, with `join` in its place.
std::vector<int> devices_with(const Platform& platform, const WorkerGroup& group,
                              const Join& join) {
  std::vector<Join> joins = group.joins();
  for (const auto& waiting : group.replacements) {
    if (waiting) joins.at(waiting->rank()) = waiting->join;
  }
  if (join.rank() < std::ssize(joins)) joins.at(join.rank()) = join;
  return devices_of(platform, joins);
}

/// The survivors' graphs are fixed, so a replacement must fit what they were captured for.
void require_replaceable(const Services& services, const ManagedBuffer& buffer,
                         const Worker& worker) {
  const WorkerGroup& group = *buffer.group();
  const v1::Membership& membership = group.membership;
  const Join& join = worker.join;
  if (join.node() != group.node())
    fail(ErrorCode::kMismatch, "this daemon is its node {}, not node {}", group.node(),
         join.node());
  if (!group.is_elastic() || buffer.record().persistent())
    require_same_device(buffer.record(), join);
  if (join.spec().launch() != v1::LAUNCH_UNSPECIFIED &&
      join.spec().launch() != membership.launch()) {
    fail(ErrorCode::kMismatch, "its group has launch {}, but {} was asked for",
         name_of(membership.launch()), name_of(join.spec().launch()));
  }
  if (services.platform.backend() == v1::BACKEND_HOST) return;
  if ((membership.concurrent_with_daemon() && !join.device().mps()) ||
      join.device().sm_count() < membership.sm_count()) {
    fail(ErrorCode::kMismatch, "a new worker needs the SMs and MPS that its group has");
  }
  if (group.is_elastic()) {
    const std::string gap =
        find_peer_gap(services, devices_with(services.platform, group, join), {&join, 1});
    if (!gap.empty()) throw Error(ErrorCode::kUnavailable, gap);
  }
  if (group.is_elastic() &&
      count_sharers(group, join.device().uuid()) >= membership.ranks_per_gpu()) {
    fail(ErrorCode::kMismatch, "its group's kernels are sized for {} on a GPU, and {} is full",
         membership.ranks_per_gpu() == 1 ? "one rank"
                                         : fmt::format("{} ranks", membership.ranks_per_gpu()),
         join.device().uuid());
  }
}

void queue(Services& services, ManagedBuffer& buffer, const std::shared_ptr<Worker>& worker) {
  require_replaceable(services, buffer, *worker);
  buffer.group()->replacements.at(worker->rank()) = worker;
  buffer.group()->rivals.erase(worker.get());
  spdlog::info("{}: {} waits to {} rank {}", worker->key.label(), worker->caller.label(),
               includes(buffer.group()->enrolled(), worker->rank()) ? "replace" : "join as",
               number_of(worker->join));
  buffer.publish();
  services.changed.notify_all();
}

/// Queues `worker` as a replacement if it fits. Returns why it must still wait, or nullopt if the
/// group is full and healthy. Such a group will not make way, so then this throws what is wrong
/// with a worker that asks for a new rank.
std::optional<std::string> find_obstacle(Services& services, ManagedBuffer& buffer,
                                         const std::shared_ptr<Worker>& worker) {
  const std::optional<Error> difference = find_difference(buffer.record(), worker->join);
  if (!buffer.group()) return difference ? difference->what() : "none is back yet";
  buffer.follow_mask();
  WorkerGroup& group = *buffer.group();
  const int rank = worker->rank();
  const bool whole = group.vacant() == 0 && group.absent() == 0 && !group.has_failed();
  const bool is_new = !includes(group.enrolled(), rank);
  if (whole && !is_new) return std::nullopt;
  try {
    // A reset that expected it may have ended.
    if (!group.is_of_job(worker->join.job())) group.forget(*worker);
    group.require_job(worker->join.job());
    if (difference) throw Error(*difference);
    if (includes(group.attached(), rank)) group.rivals.insert(worker.get());
    if (includes(group.absent(), rank)) return "its rank's worker may still come back";
    if (group.replacements.at(rank) != worker) {
      group.require_free(*worker);
      if (is_new && is_present(group.page_owner()->fd.get(), rank))
        return "its last worker has not closed the buffer";
      queue(services, buffer, worker);
    }
  } catch (const Error& error) {
    if (whole) throw;
    return error.what();
  }
  return is_new ? "the members have not called change_members(), nor has anyone run `commctl admit`"
                : "the survivors have not called reset(), nor has anyone run `commctl reset`";
}

}  // namespace

void await_place(Services& services, Lock& lock, const BufferTable& buffers,
                 const std::shared_ptr<Worker>& worker) {
  const bool founds = includes(founders(worker->join), worker->rank());
  std::vector<int> tried;
  while (!worker->group) {
    services.require_serving();
    const BufferPtr buffer = buffers.find(worker->key);
    if (buffer) require_use(services.config, worker->caller, buffer->record());
    const std::shared_ptr<WorkerGroup> group = buffer ? buffer->group() : nullptr;
    const bool held =
        group ? group->is_running() : buffer && buffer->is(ManagedBuffer::State::kAwaitingWorkers);
    if (!held && founds) return;
    if (held && group && group->is_elastic()) {
      // It may bring a GPU that the group has not had, and so may others that wait.
      const std::vector<int> devices = devices_with(services.platform, *group, worker->join);
      if (std::exchange(tried, devices) != devices) {
        try_peer_access(services, lock, devices, {&worker->join, 1});
        continue;
      }
    }
    const std::optional<std::string> obstacle =
        held ? find_obstacle(services, *buffer, worker) : "";
    if (!obstacle) return;

    if (worker->is_overdue() || worker->cancelled()) {
      if (!held) {
        fail(ErrorCode::kTimeout, "after {:g} s it has no group, and rank {} is not in first_ranks",
             worker->timeout_s(), worker->rank());
      }
      if (group && !includes(group->enrolled(), worker->rank())) {
        fail(ErrorCode::kTimeout, "after {:g} s rank {} has not been let in, since {}",
             worker->timeout_s(), worker->rank(), *obstacle);
      }
      fail(ErrorCode::kTimeout,
           "after {:g} s it is still held by {} of an earlier group; this worker cannot replace "
           "one, since {}",
           worker->timeout_s(),
           group ? name_ranks(group->attached() | group->absent(), group->first_rank()) : "workers",
           *obstacle);
    }
    services.wait(lock);
  }
}

}  // namespace commd::daemon
