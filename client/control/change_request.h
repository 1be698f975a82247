// A worker's own requests to change its buffer. Each outlasts a restart of the daemon.
#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <string>

#include "commd/commd.h"
#include "commd/v1/buffer_service.pb.h"

namespace commd::client {

struct Requester {
  const std::string& socket;
  const v1::BufferKey& key;
  v1::ChangeOptions::Participant participant;  ///< Without its timeout.
  std::chrono::nanoseconds timeout;
  /// Called before each try. It may throw to give up.
  std::function<void()> before_try;
};

void request_resize(const Requester& requester, const NewSizes& sizes, bool grow_only);
void request_suspend(const Requester& requester);
void request_resume(const Requester& requester);
void request_reset(const Requester& requester, const ResetOptions& options);
void request_members(const Requester& requester, std::span<const int> add,
                     std::span<const int> remove);
/// This one needs no other rank.
void request_mask(const Requester& requester, std::span<const int> ranks);

}  // namespace commd::client
