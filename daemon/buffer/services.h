#pragma once

#include <absl/cleanup/cleanup.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "daemon/buffer/buffer_events.h"
#include "daemon/buffer/records.h"
#include "daemon/executor/executor.h"
#include "daemon/group/worker.h"
#include "daemon/memory/allowance.h"
#include "daemon/memory/peer_access.h"
#include "daemon/relay/relay_manager.h"
#include "kernels/base/fail.h"

namespace commd::daemon {

/// A hold on Services::mutex. A function that takes one may release it meanwhile.
using Lock = std::unique_lock<std::mutex>;

/// What all of a daemon's buffers use. One mutex guards it and them.
struct Services {
  Services(Platform& platform, Config config, Tokens& tokens, std::filesystem::path state_folder)
      : platform(platform),
        config(std::move(config)),
        tokens(tokens),
        records(std::move(state_folder), problems) {}

  void require_serving() const {
    if (stopping) fail(ErrorCode::kUnavailable, "the daemon is stopping");
  }
  /// Sleeps until something changes, or it is time to look whether the caller has given up.
  void wait(Lock& lock) { changed.wait_for(lock, kCancelCheck); }

  Platform& platform;
  Config config;
  Tokens& tokens;
  Problems problems;
  Records records;
  Executor executor{platform, config.linger};
  RelayManager relays{platform, config, executor};
  PeerAccess peer_access{platform};
  QuotaTracker quotas{platform, config};
  Allowance descriptors{"file descriptors", "close or destroy buffers, or raise its `ulimit -n`",
                        descriptors_for_clients};
  BufferEvents events{config};
  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<bool> stopping = false;

  // The registry sets these, to hear from its buffers.
  std::function<void(const Key&)> on_removed;
  std::function<void(const Key&)> on_unused;
};

inline void require_wanted(const Cancelled& cancelled) {
  if (cancelled && cancelled()) fail(ErrorCode::kAborted, "its caller has given up");
}

/// Runs slow work with the lock released. The caller must check its buffer again afterwards.
template <class Work>
auto unlocked(Lock& lock, const Work& work) {
  lock.unlock();
  const absl::Cleanup relock = [&] { lock.lock(); };
  return work();
}

}  // namespace commd::daemon
