#include "client/control/buffer_control.h"

#include <numeric>

#include "client/control/connection.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"

namespace commd::client {
namespace {

using namespace std::chrono_literals;
using Stub = Connection::Stub;

std::vector<int> list_of(RankSet ranks, int world_size) {
  std::vector<int> list;
  for (int rank = 0; rank < world_size; ++rank) {
    if (includes(ranks, rank)) list.push_back(rank);
  }
  return list;
}

}  // namespace

v1::ResizeBufferRequest resize_request(const NewSizes& sizes) {
  v1::ResizeBufferRequest request;
  if (sizes.max_tokens) request.set_max_tokens(*sizes.max_tokens);
  if (sizes.hidden) request.set_hidden(*sizes.hidden);
  if (sizes.dtype) request.set_dtype(to_proto(*sizes.dtype));
  if (sizes.arena_bytes) request.set_arena_bytes(*sizes.arena_bytes);
  if (sizes.num_experts) request.set_num_experts(*sizes.num_experts);
  if (sizes.top_k) request.set_top_k(*sizes.top_k);
  if (sizes.role) request.set_role(to_proto(*sizes.role));
  return request;
}

template <class Method, class Request>
void BufferControl::ask(Method method, Request request, std::optional<std::uint64_t> timeout_ns) {
  v1::ChangeOptions::Participant participant;
  participant.set_group_id(group_id_);
  participant.set_rank(memory().group.rank);
  participant.set_joint_changes(sequencer_.settled().joint_changes);
  participant.set_calls(sequencer_.calls_since_reset());
  // Any peer can write the page.
  constexpr std::uint64_t kForeverNs = 1'000'000'000'000'000'000;
  const std::uint64_t own_ns = std::min(load_sys(memory().own_status().timeout_ns), kForeverNs);
  const auto deadline = Clock::now() + std::chrono::nanoseconds(timeout_ns.value_or(own_ns));
  *request.mutable_key() = attachment_.join.key();
  while (true) {
    if (const auto reason = control_thread_.cut_off_reason())
      throw attachment_.with_context(*reason);
    const auto left =
        std::max(std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()), 1ms);
    participant.set_timeout_ms(left.count());
    if constexpr (requires { request.options(); })
      *request.mutable_options()->mutable_participant() = participant;
    try {
      Connection(attachment_.socket).call(method, request, left + Connection::kTimeout<Request>);
      return;
    } catch (const Error& error) {
      // There is no daemon, or this rank is not back with it yet.
      const bool between_daemons =
          error.code() == ErrorCode::kUnavailable || error.code() == ErrorCode::kNotFound;
      if (!between_daemons || Clock::now() >= deadline) throw;
    }
    Interruption::check();
    std::this_thread::sleep_for(20ms);
  }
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
  wanted.shape = wanted.shape.resized(sizes);
  wanted.asked_arena_bytes = sizes.arena_bytes.value_or(wanted.asked_arena_bytes);
  v1::ResizeBufferRequest request = resize_request(sizes);
  request.set_grow_only(wanted.covers(sequencer_.agreed()) && !memory().relay);
  const Calls::Lock lock = request.grow_only() ? Calls::Lock() : calls_.lock_launches();
  if (!request.grow_only()) finish_own_work(memory().relay ? "resize" : "shrink");
  ask(&Stub::ResizeBuffer, request);
  sequencer_.agree_on(wanted);
}

void BufferControl::suspend() {
  const Calls::Lock lock = calls_.lock_launches();
  finish_own_work("suspend");
  ask(&Stub::SuspendBuffer, v1::SuspendBufferRequest());
}

void BufferControl::resume() {
  const Calls::Lock lock = calls_.lock_launches();
  ask(&Stub::ResumeBuffer, v1::ResumeBufferRequest());
}

std::vector<Stop> BufferControl::reset(const ResetOptions& options) {
  Calls::Lock lock;
  try {
    lock = calls_.lock_launches();
    finish_own_work("reset");
    resets_.set_step(options.step);
    v1::ResetBufferRequest request;
    request.set_join_token(options.join_token);
    request.set_group_token(plain(options.group_token));
    ask(&Stub::ResetBuffer, request, attachment_.settings.join_timeout_ns);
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
  v1::ChangeMembersRequest request;
  request.mutable_add()->Add(add.begin(), add.end());
  request.mutable_remove()->Add(remove.begin(), remove.end());
  let_go(remove, [&] { ask(&Stub::ChangeMembers, request, timeout_ns); });
}

bool BufferControl::readmit(std::uint64_t wait_ns) {
  const Calls::Lock lock = calls_.lock_launches();
  // A step that is still in flight may yet mask a rank, and all must see the same mask.
  finish_own_work("readmit ranks");
  if (memory().status().has_masked(memory().group.rank)) return false;
  if (memory().status().rank_mask().masked_ranks() == 0) return true;
  v1::ChangeMembersRequest request;
  request.set_readmit_within_ms(
      std::chrono::ceil<std::chrono::milliseconds>(std::chrono::nanoseconds(wait_ns)).count());
  ask(&Stub::ChangeMembers, request, wait_ns + attachment_.settings.join_timeout_ns);
  return true;
}

void BufferControl::mask(std::span<const int> ranks) {
  v1::MaskRanksRequest request;
  request.mutable_ranks()->Add(ranks.begin(), ranks.end());
  let_go(ranks, [&] { ask(&Stub::MaskRanks, request); });
}

}  // namespace commd::client
