// A rank's requests to resize, suspend, resume and reset its buffer.
#include "client/rank.h"
#include "kernels/core/fail.h"

namespace commd::client {

Requester Rank::requester(std::uint64_t timeout_ns) {
  return {attachment_.socket,
          attachment_.join.key(),
          group_id_,
          memory().group.rank,
          std::chrono::nanoseconds(timeout_ns),
          [this] {
            if (while_waiting_) while_waiting_();
            if (const auto reason = keeper_->cut_off_reason()) throw blame(*reason);
          }};
}

Requester Rank::requester() {
  // Any peer can write the page.
  constexpr std::uint64_t kForeverNs = 1'000'000'000'000'000'000;
  return requester(std::min(load_shared(memory().own_status().timeout_ns), kForeverNs));
}

void Rank::finish_own_work(const char* request) {
  if (!finish_calls())
    throw blame({ErrorCode::kConflict, fmt::format("cannot {} during graph capture", request)});
  memory().arena->unpin_dropped();
  memory().publish_stakes();
}

void Rank::resize(const NewSizes& sizes) {
  Capacity wanted = turnstile_.agreed();
  Shape& shape = wanted.shape;
  shape.max_tokens = sizes.max_tokens.value_or(shape.max_tokens);
  shape.hidden = sizes.hidden.value_or(shape.hidden);
  shape.dtype = sizes.dtype.value_or(shape.dtype);
  shape.num_experts = sizes.num_experts.value_or(shape.num_experts);
  shape.top_k = sizes.top_k.value_or(shape.top_k);
  shape.role = sizes.role.value_or(shape.role);
  wanted.arena_bytes = sizes.arena_bytes.value_or(wanted.arena_bytes);
  if (wanted.covers(turnstile_.agreed()) && !memory().relay) {
    request_resize(requester(), sizes, true);
    return turnstile_.agree_on(wanted);
  }
  const std::lock_guard lock(launch_mutex_);
  finish_own_work(memory().relay ? "resize" : "shrink");
  request_resize(requester(), sizes, false);
  turnstile_.agree_on(wanted);
}

void Rank::suspend() {
  const std::lock_guard lock(launch_mutex_);
  finish_own_work("suspend");
  request_suspend(requester());
}

void Rank::resume() {
  const std::lock_guard lock(launch_mutex_);
  request_resume(requester());
}

void Rank::reset(const std::string& join_token) {
  const std::lock_guard lock(launch_mutex_);
  finish_own_work("reset");
  request_reset(requester(attachment_.settings.join_timeout_ns), join_token);
}

}  // namespace commd::client
