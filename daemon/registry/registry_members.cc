// Workers that enter a running group, and ranks that drop out of an elastic one.
#include <spdlog/spdlog.h>

#include "daemon/registry/registry.h"
#include "kernels/base/fail.h"
#include "kernels/core/names.h"
#include "proto/convert.h"
#include "proto/ipc/presence.h"

namespace commd::daemon {
namespace {

/// How many of the group's workers, and of those that wait for it, use the GPU.
int count_sharers(const Session& session, const std::string& uuid) {
  const auto shares = [&](const std::shared_ptr<Member>& member) {
    return member && member->join.device().uuid() == uuid;
  };
  return static_cast<int>(std::ranges::count_if(session.members(), shares) +
                          std::ranges::count_if(session.replacements, shares));
}

}  // namespace

/// While an earlier group holds the buffer, a worker waits for it to leave, or for a reset to let
/// the worker into it. Which will come is not known yet.
void Registry::await_place(Lock& lock, const std::shared_ptr<Member>& member) {
  const bool founds = includes(founders(member->join), member->rank());
  while (!member->session) {
    require_serving();
    const EntryPtr entry = find(member->key);
    if (entry) require_use(config_, member->caller, entry->record);
    const std::shared_ptr<Session> session = entry ? entry->session : nullptr;
    const bool held = session ? session->is_running() : entry && entry->awaits_return();
    if (!held && founds) return;
    const std::optional<std::string> obstacle = held ? find_obstacle(*entry, member) : "";
    if (!obstacle) return;

    if (member->is_overdue() || member->cancelled()) {
      if (!held) {
        fail(ErrorCode::kTimeout, "after {:g} s it has no group, and rank {} is not in first_ranks",
             member->timeout_s(), member->rank());
      }
      if (session && !includes(session->enrolled(), member->rank())) {
        fail(ErrorCode::kTimeout, "after {:g} s rank {} has not been let in, since {}",
             member->timeout_s(), member->rank(), *obstacle);
      }
      fail(ErrorCode::kTimeout,
           "after {:g} s it is still held by {} of an earlier group; this worker cannot replace "
           "one, since {}",
           member->timeout_s(),
           session ? name_ranks(session->attached() | session->absent(), session->first_rank())
                   : "workers",
           *obstacle);
    }
    changed_.wait_for(lock, kCancelCheck);
  }
}

/// Lines a worker up if it fits, and returns what keeps it waiting; nothing if it has no hope. A
/// group that is whole will not make way, so then this throws what is wrong with a newcomer.
std::optional<std::string> Registry::find_obstacle(Entry& entry,
                                                   const std::shared_ptr<Member>& member) {
  const std::optional<Error> difference = find_difference(entry.record, member->join.spec());
  if (!entry.session) return difference ? difference->what() : "none is back yet";
  follow_roster(entry);
  Session& session = *entry.session;
  const int rank = member->rank();
  const bool whole = session.vacant() == 0 && session.absent() == 0 && !session.has_failed();
  const bool is_new = !includes(session.enrolled(), rank);
  if (whole && !is_new) return std::nullopt;
  try {
    // A reset that expected it may have ended.
    if (!session.is_of_job(member->join.job())) session.forget(*member);
    session.require_job(member->join.job());
    if (difference) throw Error(*difference);
    if (includes(session.attached(), rank)) session.rivals.insert(member.get());
    if (includes(session.absent(), rank)) return "its rank's worker may still come back";
    if (session.replacements.at(rank) != member) {
      session.require_free(*member);
      if (is_new && is_present(session.page_owner()->fd.get(), rank))
        return "its last worker has not closed the buffer";
      queue(entry, member);
    }
  } catch (const Error& error) {
    if (whole) throw;
    return error.what();
  }
  return is_new ? "the members have not called change_members(), nor has anyone run `commctl admit`"
                : "the survivors have not called reset(), nor has anyone run `commctl reset`";
}

void Registry::queue(Entry& entry, const std::shared_ptr<Member>& member) {
  require_replaceable(entry, *member);
  entry.session->replacements.at(member->rank()) = member;
  entry.session->rivals.erase(member.get());
  spdlog::info("{}: {} waits to {} rank {}", member->key.label(), member->caller.label(),
               includes(entry.session->enrolled(), member->rank()) ? "replace" : "join as",
               number_of(member->join));
  publish(entry);
  changed_.notify_all();
}

/// The survivors' graphs are fixed, so a replacement must fit what they were captured for.
void Registry::require_replaceable(const Entry& entry, const Member& member) const {
  const Session& session = *entry.session;
  const v1::Membership& group = session.membership;
  const Join& join = member.join;
  if (join.node() != session.node())
    fail(ErrorCode::kMismatch, "this daemon is its node {}, not node {}", session.node(),
         join.node());
  if (!session.is_elastic() || entry.record.persistent()) require_same_device(entry.record, join);
  if (join.spec().launch() != v1::LAUNCH_UNSPECIFIED && join.spec().launch() != group.launch()) {
    fail(ErrorCode::kMismatch, "its group has launch {}, but {} was asked for",
         name_of(group.launch()), name_of(join.spec().launch()));
  }
  const bool too_old = join.newest_layout_version() < group.layout_version();
  if (too_old || join.oldest_layout_version() > group.layout_version()) {
    fail(ErrorCode::kMismatch, "its group has layout version {}; upgrade {}",
         group.layout_version(), too_old ? "this client" : "the other ranks' clients");
  }
  if (platform_.backend() == v1::BACKEND_HOST) return;
  const RankSet unreached = session.attached_where([&](const Member& peer) {
    const std::string& uuid = peer.join.device().uuid();
    return uuid != join.device().uuid() &&
           std::ranges::count(join.device().peer_uuids(), uuid) == 0;
  });
  if ((group.launch() == v1::LAUNCH_INLINE && unreached != 0) ||
      (group.concurrent_with_daemon() && !join.device().mps()) ||
      join.device().sm_count() < group.sm_count()) {
    fail(ErrorCode::kMismatch,
         "a new worker needs to see the same GPUs as its group, and to have its SMs and MPS");
  }
  if (session.is_elastic() &&
      count_sharers(session, join.device().uuid()) >= group.ranks_per_gpu()) {
    fail(ErrorCode::kMismatch, "its group's kernels are sized for {} on a GPU, and {} is full",
         group.ranks_per_gpu() == 1 ? "one rank" : fmt::format("{} ranks", group.ranks_per_gpu()),
         join.device().uuid());
  }
}

v1::Buffer Registry::mask(Caller caller, const Key& key, RankSet ranks,
                          const Cancelled& cancelled) {
  Lock lock(mutex_);
  const EntryPtr entry = find_visible(caller, key);
  try {
    require_elastic(entry->record.spec(), ranks);
    if (ranks == 0) fail(kBad, "no rank was named");
    await_turn(lock, *entry, cancelled, true);
    require_serving();
    if (entry->awaits_return()) fail(ErrorCode::kUnavailable, "its workers are not back yet");
    if (!entry->session || !entry->session->is_running())
      fail(ErrorCode::kConflict, "no group is running on it");
    if (!entry->session->page().status.mask(ranks, entry->session->world_size()))
      fail(kBad, "masking {} would leave it with no rank; destroy it instead", name_ranks(ranks));
  } catch (const Error& error) {
    throw key.blame(error);
  }
  spdlog::info("{}: {} asked to mask {}", key.label(), caller.label(), name_ranks(ranks));
  follow_group(*entry, true);
  return entry->describe();
}

/// A change has its own idea of who is there, and so goes first.
void Registry::follow_roster(Entry& entry) {
  if (entry.changing || !entry.session || !entry.session->is_running()) return;
  Session& session = *entry.session;
  const RankSet gone = session.follow_roster();
  if (gone == 0) return;
  executor_.wake();
  pin_masked(entry, entry.record.absent_ranks());
  spdlog::warn("{}: goes on without {}; its members, version {}, are {}", entry.key.label(),
               name_ranks(gone), session.page().status.roster().version(),
               name_ranks(session.enrolled()));
  changed_.notify_all();
}

/// For when the buffer's own charge no longer covers `ranks`.
void Registry::pin_masked(const Entry& entry, RankSet ranks) {
  for (int rank = 0; entry.session && rank < entry.session->world_size(); ++rank) {
    const std::shared_ptr<Member>& member = entry.session->masked(rank);
    if (includes(ranks, rank) && member && !member->pinned)
      pin(*member, entry.record.owner_uid(), lasting_bytes(entry.session->membership.layout()));
  }
}

}  // namespace commd::daemon
