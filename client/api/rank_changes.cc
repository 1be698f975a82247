// A rank's requests to resize, suspend, resume and reset its buffer.
#include "client/api/rank.h"
#include "kernels/base/fail.h"

namespace commd::client {

Requester Rank::requester(std::uint64_t timeout_ns) {
  v1::ChangeOptions::Participant participant;
  participant.set_group_id(group_id_);
  participant.set_rank(memory().group.rank);
  participant.set_joint_changes(sequencer_.settled().joint_changes);
  participant.set_calls(sequencer_.calls_since_reset());
  return {attachment_.socket, attachment_.join.key(), participant,
          std::chrono::nanoseconds(timeout_ns), [this] {
            if (const auto reason = control_thread_->cut_off_reason()) throw with_context(*reason);
          }};
}

Requester Rank::requester() {
  // Any peer can write the page.
  constexpr std::uint64_t kForeverNs = 1'000'000'000'000'000'000;
  return requester(std::min(load_sys(memory().own_status().timeout_ns), kForeverNs));
}

void Rank::finish_own_work(const char* request) {
  if (!finish_calls())
    throw with_context(
        {ErrorCode::kConflict, fmt::format("cannot {} during graph capture", request)});
  memory().arena->unpin_dropped();
  memory().publish_memory_in_use();
}

void Rank::resize(const NewSizes& sizes) {
  Capacity wanted = sequencer_.agreed();
  Shape& shape = wanted.shape;
  shape.max_tokens = sizes.max_tokens.value_or(shape.max_tokens);
  shape.hidden = sizes.hidden.value_or(shape.hidden);
  shape.dtype = sizes.dtype.value_or(shape.dtype);
  shape.num_experts = sizes.num_experts.value_or(shape.num_experts);
  shape.top_k = sizes.top_k.value_or(shape.top_k);
  shape.role = sizes.role.value_or(shape.role);
  wanted.asked_arena_bytes = sizes.arena_bytes.value_or(wanted.asked_arena_bytes);
  if (wanted.covers(sequencer_.agreed()) && !memory().relay) {
    request_resize(requester(), sizes, true);
    return sequencer_.agree_on(wanted);
  }
  const Lock lock = lock_launches();
  finish_own_work(memory().relay ? "resize" : "shrink");
  request_resize(requester(), sizes, false);
  sequencer_.agree_on(wanted);
}

void Rank::suspend() {
  const Lock lock = lock_launches();
  finish_own_work("suspend");
  request_suspend(requester());
}

void Rank::resume() {
  const Lock lock = lock_launches();
  request_resume(requester());
}

std::vector<Stop> Rank::reset(const ResetOptions& options) {
  Lock lock;
  try {
    lock = lock_launches();
    finish_own_work("reset");
    resets_.set_step(options.step);
    request_reset(requester(attachment_.settings.join_timeout_ns), options);
    sequencer_.settled();
  } catch (...) {
    // Its caller meant to start again, so its peers must not pair their next calls with its own.
    resets_.set_step(std::nullopt);
    memory().status().report(Reporter::client(memory().group.rank),
                             {FaultKind::kInterrupted, only(memory().group.rank)});
    std::atomic_ref(memory().status().resetting) &= ~only(memory().group.rank);
    throw;
  }
  resets_.set_step(std::nullopt);
  return stops();
}

}  // namespace commd::client
