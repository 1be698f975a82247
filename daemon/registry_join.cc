// How workers join and leave the registry's buffers. Joining is all or nothing.
#include <spdlog/spdlog.h>

#include "daemon/registry.h"
#include "kernels/core/fail.h"
#include "kernels/core/text.h"
#include "proto/convert.h"

namespace commd::daemon {
namespace {

using namespace std::chrono_literals;

// gRPC does not signal a cancelled stream, so waits look for it this often.
constexpr auto kCancelCheck = 20ms;
constexpr auto kRefusalLife = 30s;
constexpr auto kPatienceAfterRefusal = 5s;

RankSet as_set(int rank) { return rank >= 0 && rank < kMaxRanks ? RankSet{1} << rank : 0; }

double seconds(const Member& member) {
  return std::chrono::duration<double>(member.join_timeout).count();
}

}  // namespace

Member Registry::join(const Join& join, std::function<bool()> cancelled) {
  const Key key = Key::from(join.key());
  Lock lock(mutex_);
  drop_stale_refusals(key, join.rank());
  try {
    validate(join);
    const std::chrono::milliseconds timeout(join.join_timeout_ms());
    Member member{nullptr, join.rank(), timeout, Clock::now(), std::move(cancelled)};
    await_vacancy(lock, key, member);
    member.session = admit(key, join);
    return member;
  } catch (const Error& error) {
    spdlog::warn("{}: refused rank {}: {}", key.label(), join.rank(), error.what());
    refuse(key, join.rank(), error);
    throw key.blame(error);
  }
}

/// A rank that comes after its group was refused must not wait long for peers that have given up.
/// If one of those tries again, though, the refusal no longer says anything.
void Registry::drop_stale_refusals(const Key& key, int rank) {
  std::erase_if(refusals_, [&, now = Clock::now()](const auto& item) {
    return item.second.expires < now ||
           (item.first == key && (item.second.told & as_set(rank)) != 0);
  });
}

/// A worker that closes a buffer and opens it again may be ahead of its peers.
void Registry::await_vacancy(Lock& lock, const Key& key, const Member& member) {
  while (true) {
    if (stopping_) fail(ErrorCode::kUnavailable, "the daemon is stopping");
    const auto found = entries_.find(key);
    if (found == entries_.end() || !found->second.session) return;
    const Session& session = *found->second.session;
    if (session.state() != v1::BUFFER_STATE_CLOSING && session.state() != v1::BUFFER_STATE_FAILED)
      return;
    if (Clock::now() - member.since >= member.join_timeout || member.cancelled()) {
      fail(ErrorCode::kTimeout, "after {:g} s it is still held by {} of an earlier group",
           seconds(member), name_ranks(session.attached()));
    }
    changed_.wait_for(lock, kCancelCheck);
  }
}

/// One bad join fails the ranks that are waiting for the group to fill, but never a full group.
void Registry::refuse(const Key& key, int rank, const Error& error) {
  const auto found = entries_.find(key);
  const Session* session = found == entries_.end() ? nullptr : found->second.session.get();
  if (session != nullptr && session->storage()) return;
  const RankSet told = as_set(rank) | (session == nullptr ? 0 : session->attached());
  if (session != nullptr) end_session(key, key.blame(error));
  refusals_.insert_or_assign(key, Refusal{error, told, Clock::now() + kRefusalLife});
}

std::shared_ptr<Session> Registry::admit(const Key& key, const Join& join) {
  Entry& entry = entries_.try_emplace(key, Entry{join.spec()}).first->second;
  if (!entry.session) entry.session = std::make_shared<Session>(key, entry.spec);
  Session& session = *entry.session;
  session.admit(join);
  if (session.not_joined() != 0) return entry.session;

  refusals_.erase(key);
  if (entry.devices.empty()) entry.spec = session.spec();
  if (!entry.storage) {
    entry.storage = std::make_shared<const Storage>(
        platform_, entry.spec, entry.devices.empty() ? session.devices(platform_) : entry.devices);
  }
  session.start(platform_, executor_, entry.storage);
  changed_.notify_all();
  return entry.session;
}

void Registry::await_others(Lock& lock, const Member& member, RankSet (Session::*missing)() const,
                            const char* step) {
  const Session& session = *member.session;
  while (!session.verdict()) {
    const RankSet absent = (session.*missing)();
    if (absent == 0) return;
    if (member.cancelled()) fail(ErrorCode::kAborted, "the worker went away");
    const Key& key = session.key();
    const auto waited = Clock::now() - member.since;
    const auto refusal = refusals_.find(key);
    if (refusal != refusals_.end() && waited >= kPatienceAfterRefusal) {
      const Error& cause = refusal->second.error;
      const std::string message =
          fmt::format("{} did not join after this refusal: {}", name_ranks(absent), cause.what());
      end_session(key, key.blame({cause.code(), message}));
    } else if (waited >= member.join_timeout) {
      const std::string message =
          fmt::format("{} did not {} within {:g} s", name_ranks(absent), step, seconds(member));
      end_session(key, key.blame({ErrorCode::kTimeout, message}));
    } else {
      changed_.wait_for(lock, kCancelCheck);
    }
  }
  throw Error(*session.verdict());
}

Offer Registry::await_offer(const Member& member) {
  Lock lock(mutex_);
  await_others(lock, member, &Session::not_joined, "join");
  const Session& session = *member.session;
  const LaunchChoice& choice = session.choice();
  Offer offer{{}, session.storage()->fds_for(member.rank, choice.launch), session.storage()};
  *offer.grant.mutable_buffer() = describe(session.key(), entries_.at(session.key()));
  offer.grant.set_control_bytes(session.storage()->sizes().control_bytes);
  offer.grant.set_slot_bytes(session.storage()->sizes().slot_bytes);
  offer.grant.set_sm_count(choice.share.sm_count);
  offer.grant.set_ranks_per_gpu(choice.share.ranks_per_gpu);
  offer.grant.set_concurrent_with_daemon(choice.concurrent);
  offer.grant.set_warning(choice.warning);
  return offer;
}

void Registry::await_ready(const Member& member, const v1::AttachRequest::Mapped& mapped) {
  Lock lock(mutex_);
  Session& session = *member.session;
  if (mapped.problem().empty()) {
    session.mark_mapped(member.rank);
    changed_.notify_all();
  } else if (!session.verdict()) {
    const std::string message =
        fmt::format("rank {} could not map it: {}", member.rank, quote(mapped.problem()));
    end_session(session.key(), session.key().blame({error_code(mapped.code()), message}));
  }
  await_others(lock, member, &Session::not_mapped, "map the memory");
}

void Registry::depart(const Member& member, bool cleanly) {
  const Lock lock(mutex_);
  Session& session = *member.session;
  if (session.verdict()) return;
  if (session.state() != v1::BUFFER_STATE_JOINING) {
    session.depart(member.rank, cleanly);
    if (session.attached() != 0) return;
  }
  const std::string message =
      fmt::format("rank {} went away while the ranks were joining", member.rank);
  end_session(session.key(), session.key().blame({ErrorCode::kAborted, message}));
}

}  // namespace commd::daemon
