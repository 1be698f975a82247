#include "client/control/buffer_control.h"

#include <numeric>

#include "kernels/base/fail.h"

namespace commd::client {
namespace {

std::vector<int> list_of(RankSet ranks, int world_size) {
  std::vector<int> list;
  for (int rank = 0; rank < world_size; ++rank) {
    if (includes(ranks, rank)) list.push_back(rank);
  }
  return list;
}

}  // namespace

Requester BufferControl::requester(std::uint64_t timeout_ns) {
  v1::ChangeOptions::Participant participant;
  participant.set_group_id(group_id_);
  participant.set_rank(memory().group.rank);
  participant.set_joint_changes(sequencer_.settled().joint_changes);
  participant.set_calls(sequencer_.calls_since_reset());
  return {attachment_.socket, attachment_.join.key(), participant,
          std::chrono::nanoseconds(timeout_ns), [this] {
            if (const auto reason = control_thread_.cut_off_reason())
              throw attachment_.with_context(*reason);
          }};
}

Requester BufferControl::requester() {
  // Any peer can write the page.
  constexpr std::uint64_t kForeverNs = 1'000'000'000'000'000'000;
  return requester(std::min(load_sys(memory().own_status().timeout_ns), kForeverNs));
}

void BufferControl::finish_own_work(const char* request) {
  if (!calls_.finish_calls())
    throw attachment_.with_context(
        {ErrorCode::kConflict, fmt::format("cannot {} during graph capture", request)});
  memory().arena->unpin_dropped();
  memory().publish_memory_in_use();
}

void BufferControl::resize(const NewSizes& sizes) {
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
  const Calls::Lock lock = calls_.lock_launches();
  finish_own_work(memory().relay ? "resize" : "shrink");
  request_resize(requester(), sizes, false);
  sequencer_.agree_on(wanted);
}

void BufferControl::suspend() {
  const Calls::Lock lock = calls_.lock_launches();
  finish_own_work("suspend");
  request_suspend(requester());
}

void BufferControl::resume() {
  const Calls::Lock lock = calls_.lock_launches();
  request_resume(requester());
}

std::vector<Stop> BufferControl::reset(const ResetOptions& options) {
  Calls::Lock lock;
  try {
    lock = calls_.lock_launches();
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
  return resets_.stops();
}

Members BufferControl::members() const {
  if (memory().relay) {
    Members all{0, std::vector<int>(memory().world_size), {}};
    std::iota(all.ranks.begin(), all.ranks.end(), 0);
    return all;
  }
  const RankMask rank_mask = memory().status().rank_mask();
  const int world_size = memory().group.world_size;
  return {rank_mask.version(), list_of(~rank_mask.masked_ranks(), world_size),
          list_of(load_sys(memory().page.host().waiting), world_size)};
}

/// Makes a request that takes `ranks` out. Their going is no news to the caller; and if this rank
/// is among them, it may be cut off before it hears the answer.
template <class Request>
void BufferControl::let_go(std::span<const int> ranks, Request request) {
  RankSet going = 0;
  for (const int rank : ranks) going |= rank >= 0 && rank < kMaxRanks ? only(rank) : 0;
  const auto is_out = [&] { return memory().status().has_masked(memory().group.rank); };
  if (is_out()) calls_.check();
  mask_watch_.expect(going);
  try {
    request();
  } catch (...) {
    if (is_out() && mask_watch_.has_asked_to_leave()) return;
    mask_watch_.expect(0);
    throw;
  }
  if (!is_out()) mask_watch_.expect(0);
}

void BufferControl::change_members(std::span<const int> add, std::span<const int> remove,
                                   std::optional<double> timeout_s) {
  const std::uint64_t timeout_ns =
      timeout_s ? to_nanoseconds("timeout", *timeout_s) : attachment_.settings.join_timeout_ns;
  const Calls::Lock lock = calls_.lock_launches();
  finish_own_work("change its members");
  let_go(remove, [&] { request_members(requester(timeout_ns), add, remove); });
}

void BufferControl::mask(std::span<const int> ranks) {
  let_go(ranks, [&] { request_mask(requester(), ranks); });
}

}  // namespace commd::client
