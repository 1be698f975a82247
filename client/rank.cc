#include "client/rank.h"

#include "kernels/core/fail.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/text.h"
#include "kernels/core/trace_range.h"
#include "proto/convert.h"

namespace commd::client {

Rank::Rank(const AttachParameters& parameters)
    : attachment_(parameters),
      device_(parameters.backend == Backend::kHost ? kHostDevice : memory().device),
      group_id_(attachment_.membership.group_id()),
      while_waiting_(parameters.options.while_waiting),
      turnstile_(Capacity::of(attachment_.membership)),
      watchdog_(
          std::make_unique<Watchdog>(attachment_.name(), memory(), attachment_.settings.on_fault)),
      keeper_(std::make_unique<Keeper>(attachment_, turnstile_, *watchdog_)) {}

Error Rank::blame(const Error& error) const {
  return {error.code(), fmt::format("buffer {}: {}", quote(attachment_.name()), error.what())};
}

void Rank::check() const {
  const auto fault = read_fault(memory().status(), attachment_.name());
  if (!fault) return;
  if (fault->code() != ErrorCode::kTimeout || memory().is_inline() || !watchdog_->is_daemon_away())
    throw Error(*fault);
  fail(ErrorCode::kTimeout, "{}; there is no daemon: start commd, then reset", fault->what());
}

void Rank::require_awake(const Capacity& capacity) {
  if (!capacity.suspended) return;
  check();
  const bool resumed = !turnstile_.admit_other().capacity.suspended;
  if (resumed)
    throw blame({ErrorCode::kConflict,
                 "another rank made this call while it was suspended, so it fails on all"});
  const std::string& name_space = attachment_.join.key().namespace_();
  const std::string flag = name_space == kDefaultNamespace ? "" : " --namespace " + name_space;
  throw blame({ErrorCode::kConflict,
               fmt::format("it is suspended; call resume(), or run `commctl{} resume {}`", flag,
                           attachment_.name())});
}

void Rank::run(const AllReduceOp& op, const Capacity& capacity, void* stream) {
  const TraceRange range(op.kind);
  try {
    launcher().run(op, capacity, stream);
  } catch (const Error& error) {
    // Some of it may have been enqueued, so this rank no longer knows where its peers are.
    memory().report(FaultKind::kLaunchFailed);
    launcher().order_gate({GateOrder::kGuardAndFail});
    throw blame(error);
  }
  // A host operation has finished by now. A GPU's failure shows at a later call.
  if (device_ == kHostDevice) check();
}

void Rank::reject_call(void* stream) {
  const std::lock_guard lock(launch_mutex_);
  check();
  const Turnstile::Pass pass = launcher().is_capturing(stream)
                                   ? turnstile_.admit_capture()
                                   : turnstile_.admit_call([](const Capacity&) { return true; });
  if (!pass.capacity.suspended) launcher().reject(stream);
}

std::shared_ptr<std::byte> Rank::allocate(std::int64_t bytes) {
  check();
  const Turnstile::Pass pass = turnstile_.admit_other();
  require_awake(pass.capacity);
  try {
    std::shared_ptr<std::byte> block = memory().arena->allocate(bytes, pass.capacity.arena_bytes);
    memory().publish_stakes();
    return block;
  } catch (const Error& error) {
    throw blame(error);
  }
}

void Rank::set_timeout(double timeout_s) const {
  store_shared(memory().own_status().timeout_ns, to_nanoseconds("timeout", timeout_s));
}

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
  if (!drain())
    throw blame({ErrorCode::kConflict, fmt::format("cannot {} during graph capture", request)});
  memory().arena->unpin_dropped();
  memory().publish_stakes();
}

void Rank::resize(const NewSizes& sizes) {
  Capacity wanted = turnstile_.agreed();
  wanted.max_tokens = sizes.max_tokens.value_or(wanted.max_tokens);
  wanted.hidden = sizes.hidden.value_or(wanted.hidden);
  wanted.dtype = sizes.dtype.value_or(wanted.dtype);
  wanted.arena_bytes = sizes.arena_bytes.value_or(wanted.arena_bytes);
  if (wanted.covers(turnstile_.agreed())) {
    request_resize(requester(), sizes, true);
    return turnstile_.agree_on(wanted);
  }
  const std::lock_guard lock(launch_mutex_);
  finish_own_work("shrink");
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

void Rank::reset() {
  const std::lock_guard lock(launch_mutex_);
  finish_own_work("reset");
  request_reset(requester(attachment_.settings.join_timeout_ns));
}

void Rank::leave() {
  keeper_.reset();
  watchdog_.reset();
  // In the page too, for when there is no daemon to tell.
  std::atomic_ref(memory().status().departed) |= only(memory().group.rank);
  attachment_.launcher.reset();
  attachment_.memory.reset();
  attachment_.lease->leave();
}

AllReduceSpec Rank::spec() {
  const v1::BufferSpec spec = keeper_->spec();
  const v1::AllReduceSpec& shape = spec.all_reduce();
  return {spec.world_size(),
          shape.max_tokens(),
          shape.hidden(),
          from_proto(shape.dtype()),
          spec.has_arena_bytes() ? std::optional(spec.arena_bytes()) : std::nullopt,
          {spec.allowed_uids().begin(), spec.allowed_uids().end()}};
}

}  // namespace commd::client
