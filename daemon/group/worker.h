#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "daemon/auth/caller.h"
#include "daemon/auth/tokens.h"
#include "daemon/executor/polling.h"
#include "daemon/group/outbox.h"
#include "daemon/memory/quota_tracker.h"
#include "daemon/memory/storage.h"
#include "daemon/spec/requests.h"

namespace commd::daemon {

/// gRPC does not signal a cancelled call, so waits look for it this often.
inline constexpr std::chrono::milliseconds kCancelCheck{20};

/// Whether the caller has given up on its request.
using Cancelled = std::function<bool()>;

class WorkerGroup;

/// One worker's lease. The registry's mutex guards what is not constant, but for the outbox.
struct Worker {
  Worker(Caller caller, Join join, Cancelled cancelled, std::function<void()> on_step = {})
      : caller(caller),
        join(std::move(join)),
        key(Key::from(this->join.key())),
        cancelled(std::move(cancelled)),
        outbox(std::move(on_step)) {}

  [[nodiscard]] int rank() const { return join.rank(); }
  [[nodiscard]] Clock::time_point deadline() const {
    return since + std::chrono::milliseconds(join.join_timeout_ms());
  }
  [[nodiscard]] bool is_overdue() const { return Clock::now() >= deadline(); }
  [[nodiscard]] double timeout_s() const {
    return static_cast<double>(join.join_timeout_ms()) / 1e3;
  }

  /// Sends a step that the worker must answer.
  void ask(v1::AttachResponse step) {
    ++unanswered;
    outbox.push(std::move(step));
  }

  const Caller caller;
  const Join join;
  const Key key;
  const Cancelled cancelled;
  const Clock::time_point since = Clock::now();

  // Attaching: an offer is made, the worker answers it, and then it is ready or refused.
  std::shared_ptr<WorkerGroup> group;
  std::optional<v1::AttachResponse> offer;
  std::future<std::vector<UniqueFd>> handed_back;
  std::optional<v1::AttachRequest::Mapped> mapped;
  bool ready = false;
  std::optional<Error> refusal;
  /// The refusal was no fault of the worker's. Its stream reads this without the registry's lock.
  std::atomic<bool> may_try_again = false;
  /// Once ready, and not changed afterwards, so the lease's thread may read it with no lock.
  std::weak_ptr<const Page> page;

  Outbox<v1::AttachResponse> outbox;
  Tokens::Token token;
  int unanswered = 0;
  std::optional<v1::AttachRequest::Prepared> prepared;
  std::optional<v1::AttachRequest::Held> held;
  bool gone = false;
  /// What the worker still maps of a buffer that was destroyed, or has gone on without it.
  QuotaTracker::Charge pinned;
  uid_t pinned_uid = 0;
};

}  // namespace commd::daemon
