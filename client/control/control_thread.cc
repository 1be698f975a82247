#include "client/control/control_thread.h"

#include "client/process/log.h"
#include "kernels/base/fail.h"
#include "kernels/base/sleep.h"
#include "kernels/core/fault_report.h"
#include "kernels/core/trace_range.h"
#include "proto/ipc/fd_passing.h"

namespace commd::client {
namespace {

using namespace std::chrono_literals;

constexpr auto kRetryInterval = 50ms;

/// Other errors may pass: either side may be short of descriptors or memory, or be misconfigured.
bool is_final_refusal(ErrorCode code) {
  return code == ErrorCode::kAborted || code == ErrorCode::kConflict ||
         code == ErrorCode::kMismatch || code == ErrorCode::kInvalidArgument;
}

}  // namespace

ControlThread::ControlThread(Attachment& attachment, CallSequencer& sequencer, Watchdog& watchdog,
                             MaskWatch& rank_mask, ResetNews& resets)
    : attachment_(attachment),
      memory_(*attachment.memory),
      launcher_(*attachment.launcher),
      sequencer_(sequencer),
      watchdog_(watchdog),
      mask_watch_(rank_mask),
      resets_(resets),
      guarded_(attachment.starts_guarded),
      spec_(attachment.membership.spec()),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

v1::BufferSpec ControlThread::spec() {
  const std::lock_guard lock(mutex_);
  return spec_;
}

std::optional<Error> ControlThread::cut_off_reason() {
  const std::lock_guard lock(mutex_);
  return cut_off_;
}

void ControlThread::run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    try {
      const bool has_chores =
          must_release_ || (guarded_ && !destroyed_ && !attachment_.membership.suspended());
      const Clock::time_point wake =
          pending_ ? pending_->deadline : Clock::now() + (has_chores ? kRetryInterval : 1h);
      if (const auto step = attachment_.lease->receive(wake, stop)) {
        follow(*step);
      } else {
        settle();
        if (attachment_.lease->ended() && !reattach(stop)) return retire(stop);
      }
      if (must_release_) must_release_ = !release_destroyed();
    } catch (const std::exception& error) {
      // This rank's memory is in no known state, so no launch may touch it.
      log(attachment_.name(), error.what());
      memory_.report(FaultKind::kLaunchFailed);
      store_sys(memory_.own_status().usable_bytes, std::int64_t{0});
      cut_off({ErrorCode::kInternal,
               fmt::format("a change failed halfway: {}; close it", error.what())});
      pending_.reset();
      return refuse_calls();
    }
  }
}

/// With no daemon left to tell it so, a rank that is out still gives its memory back.
void ControlThread::retire(const std::stop_token& stop) {
  if (memory_.status().has_masked(memory_.group.rank)) follow_mask();
  while (must_release_ && !release_destroyed()) {
    if (!sleep_unless_stopped(stop, kRetryInterval)) return;
  }
}

void ControlThread::follow(const v1::AttachResponse& step) {
  v1::AttachRequest answer;
  if (step.has_prepare()) {
    const std::chrono::milliseconds timeout(step.prepare().timeout_ms());
    try {
      const bool resets = step.prepare().next().generation() != attachment_.membership.generation();
      prepare(pending_.emplace(Pending{step.prepare(), Clock::now() + timeout, resets}),
              *answer.mutable_prepared());
    } catch (const Error& error) {
      *answer.mutable_prepared()->mutable_problem() = to_problem(error);
    }
  } else if (step.has_hold()) {
    *answer.mutable_held() = hold();
  } else if (step.has_finish()) {
    settle();
    answer.mutable_finished();
  } else {
    watchdog_.wake();
    if (step.has_masked()) follow_mask();
    if (!step.has_destroyed()) return;
    settle();
    cut_off({ErrorCode::kAborted, "it was destroyed while in use"});
    destroyed_ = must_release_ = true;
    return;
  }
  attachment_.lease->send(answer);
}

/// The daemon tells of a mask only between changes. A GPU would find out for itself in a long wait,
/// but that spoils the operation.
void ControlThread::follow_mask() {
  if (!memory_.status().has_masked(memory_.group.rank)) {
    if (memory_.group.elastic) launcher_.order_gate({GateOrder::kFollowMask});
    return;
  }
  cut_off({ErrorCode::kAborted, fmt::format("rank {} is no longer a member", memory_.group.rank)});
  must_release_ = must_release_ || !destroyed_;
  destroyed_ = true;
}

/// All of a change's GPU work comes here. The driver starts none while another thread is in a copy
/// to or from pageable memory, and that copy may be waiting for an operation. So no rank holds
/// graph replays yet, nor calls unless the change needs all ranks idle.
void ControlThread::prepare(Pending& change, v1::AttachRequest::Prepared& answer) {
  const TraceRange range("prepare");
  const Prepare& step = change.step;
  // A reset forgets who was masked.
  mask_watch_.look();
  if (step.drains() && !drain(change)) return answer.set_busy(true);
  if (change.resets) resets_.record_stop(step.next().revision(), change.gate_state);
  const int experts = step.next().spec().moe().num_experts();
  if (experts != memory_.num_experts) memory_.clear_loads(experts);
  std::vector<UniqueFd> fds;
  if (!step.token().empty()) fds = redeem_token(attachment_.socket, step.token());
  change.remap = std::make_unique<PendingRemap>(memory_, step.next(), fds, step.readies_slots_of(),
                                                drained_operation_, step.renewed_ranks());
  answer.set_operation(change.gate_state.begun());
}

/// Holds the calls and guards the gate. False if an operation is running or queued.
bool ControlThread::drain(Pending& change) {
  // A GPU's kernels learn of a fault only when they wait long, so healthy traffic must be told.
  if (memory_.status().aborted()) {
    guarded_ = true;
    launcher_.order_gate({GateOrder::kGuardAndFail});
  }
  if (sequencer_.hold(true).busy || launcher_.has_queued_calls()) return false;
  store_sys(memory_.own_status().asked_at_guard, 0U);
  guarded_ = true;
  // An elastic group that is sound must go on if a newcomer fails.
  change.failed_gate = change.resets && (!memory_.shape.elastic || memory_.status().aborted());
  change.gate_state = {
      launcher_.order_gate({change.failed_gate ? GateOrder::kGuardAndFail : GateOrder::kGuard})};
  if (change.gate_state.bits == GateOrder::kBusy) return false;
  drained_operation_ = change.resets ? 0 : change.gate_state.begun();
  return true;
}

/// From here until the decision has been applied, nothing may wait for the GPU.
v1::AttachRequest::Held ControlThread::hold() {
  v1::AttachRequest::Held answer;
  if (!pending_ || !pending_->remap) {
    answer.set_busy(true);
  } else if (pending_->step.drains()) {
    // A graph that is replayed from now on waits at the gate, and an earlier one has knocked.
    RankStatus& own = memory_.own_status();
    store_before_loads(own.usable_bytes, RankStatus::kHeld);
    answer.set_busy(!pending_->gate_state.failed() && load_sys(own.asked_at_guard) != 0);
    memory_.publish_memory_in_use();
  } else {
    answer.set_calls(sequencer_.hold(false).calls);
  }
  return answer;
}

/// Makes the pending change if it was taken, and otherwise calls it off for all ranks.
void ControlThread::settle() {
  if (pending_) {
    const TraceRange range("settle");
    ChangeDecision& decision = memory_.page.host().change;
    if (decision.settle(pending_->step.next().revision(), ChangeDecision::kAborted) &&
        pending_->remap) {
      apply(*pending_);
    } else {
      if (pending_->failed_gate) memory_.report(FaultKind::kReset);
      sequencer_.release();
    }
    pending_.reset();
  }
  if (!destroyed_) open_gate();
}

void ControlThread::apply(Pending& change) {
  const Prepare& step = change.step;
  // The daemon may have died before it wrote the rank mask.
  if (memory_.shape.elastic && change.resets)
    memory_.status().mask(step.next().layout().absent_ranks(), memory_.group.world_size);
  change.remap->apply();
  attachment_.membership = step.next();
  const Capacity capacity = Capacity::of(step.next());
  memory_.num_experts = capacity.shape.num_experts;
  store_sys(memory_.own_status().usable_bytes, memory_.usable_bytes(capacity));
  if (change.resets) {
    watchdog_.forget_fault();
    resets_.note_reset(step.next().revision(), change.failed_gate && !step.in_step());
    // A graph that began before the reset must not pair its later operations with others' first.
    if (launcher_.order_gate({GateOrder::kRestart, change.gate_state}) == GateOrder::kBusy) {
      memory_.report(FaultKind::kReset);
    }
  }
  {
    const std::lock_guard lock(mutex_);
    spec_ = step.next().spec();
  }
  if (step.drains() || step.in_step()) return sequencer_.release_in_step(capacity);
  sequencer_.release_from_call(capacity, load_sys(memory_.page.host().change.first_call));
}

/// The guard stays for as long as a graph could reach memory that is not there, or the rank may be
/// behind its peers after an operator's reset.
void ControlThread::open_gate() {
  const std::int64_t usable_bytes = memory_.usable_bytes(Capacity::of(attachment_.membership));
  store_sys(memory_.own_status().usable_bytes, usable_bytes);
  if (!guarded_ || usable_bytes == 0 || memory_.live_graphs.furthest().bytes > usable_bytes ||
      load_sys(memory_.own_status().may_be_behind) != 0)
    return;
  launcher_.order_gate({GateOrder::kUnguard});
  guarded_ = false;
}

/// Gives back a destroyed buffer's slots and staging. The gate stays, for graphs that are still
/// replayed, and so do arenas whose tensors may be anywhere.
bool ControlThread::release_destroyed() {
  if (launcher_.order_gate({GateOrder::kGuardAndFail}) == GateOrder::kBusy) return false;
  store_sys(memory_.own_status().mapped_ranks, RankSet{0});
  if (memory_.slots) memory_.slots->clear();
  for (const auto& arena : memory_.peer_arenas) {
    if (arena.use_count() == 1) arena->clear();
  }
  memory_.staging.clear();
  memory_.chunk_fds = {};
  if (memory_.status().has_masked(memory_.group.rank)) return true;
  v1::AttachRequest answer;
  answer.mutable_released();
  attachment_.lease->send(answer);
  return true;
}

/// False if there will be no next daemon for this rank.
bool ControlThread::reattach(const std::stop_token& stop) {
  if (memory_.status().has_masked(memory_.group.rank)) follow_mask();
  if (destroyed_ || fault_kind(memory_.status()) == FaultKind::kDestroyed) return false;
  if (memory_.relay) memory_.report(FaultKind::kDaemonLost);
  watchdog_.set_daemon_away(true);
  log(attachment_.name(), "the daemon has gone; waiting for the next");
  const Interruption interruption([&] {
    if (stop.stop_requested()) fail(ErrorCode::kUnavailable, "it is being closed");
  });
  std::string logged;
  for (auto pause = kRetryInterval;;) {
    try {
      attachment_.reattach();
      watchdog_.set_daemon_away(false);
      log(attachment_.name(), "a new daemon has adopted it");
      return true;
    } catch (const Error& error) {
      if (is_final_refusal(error.code())) {
        log(fmt::format("the new daemon did not adopt {}", error.what()));
        cut_off(
            {ErrorCode::kUnavailable, fmt::format("the daemon did not adopt {}", error.what())});
        // An inline buffer needs no daemon once it is mapped.
        if (!memory_.is_inline()) memory_.report(FaultKind::kDaemonLost);
        return false;
      }
      const bool is_away = error.code() == ErrorCode::kUnavailable;
      pause = is_away ? kRetryInterval : std::min(2 * pause, 1000ms);
      if (!is_away && std::exchange(logged, error.what()) != error.what())
        log(attachment_.name(), fmt::format("it will try the daemon again, after: {}", logged));
    }
    if (!sleep_unless_stopped(stop, pause)) return false;
  }
}

void ControlThread::refuse_calls() {
  Capacity nothing = Capacity::of(attachment_.membership);
  nothing.suspended = true;
  sequencer_.release_in_step(nothing);
}

void ControlThread::cut_off(const Error& reason) {
  const std::lock_guard lock(mutex_);
  cut_off_ = reason;
}

}  // namespace commd::client
