#include "client/api/rank.h"

#include <sys/eventfd.h>

#include "client/ops/operands.h"
#include "client/process/log.h"
#include "kernels/base/fail.h"
#include "kernels/base/text.h"
#include "kernels/core/fault_report.h"
#include "kernels/moe/retry.h"
#include "proto/convert.h"

namespace commd::client {

Rank::Rank(const AttachParameters& parameters)
    : attachment_(parameters),
      device_(parameters.backend == Backend::kHost ? kHostDevice : memory().device),
      any_dtype_(parameters.options.any_dtype),
      any_shape_(parameters.options.any_shape),
      sequencer_(Capacity::of(attachment_.membership)),
      mask_watch_(attachment_.name(), memory(), attachment_.membership.layout().absent_ranks()),
      resets_(attachment_.name(), memory(), attachment_.membership.revision()),
      group_id_(attachment_.membership.group_id()),
      watchdog_(std::make_unique<Watchdog>(attachment_.name(), memory(), mask_watch_,
                                           attachment_.settings)),
      control_thread_(std::make_unique<ControlThread>(attachment_, sequencer_, *watchdog_,
                                                      mask_watch_, resets_)),
      control_(*this, attachment_, group_id_, sequencer_, *control_thread_, mask_watch_, resets_) {
  if (any_shape_ && memory().is_inline() && !attachment_.membership.suspended() &&
      parameters.checkpoint == nullptr)
    memory().share.ring_bytes = ring_bytes_within(sequencer_.latest().slot_bytes);
}

Rank::Lock Rank::lock_launches() { return lock_interruptibly(launch_mutex_); }

void Rank::note_long_wait() { watchdog_->wake(); }

void Rank::abandon() const {
  const Group& group = memory().group;
  memory().status().abandon(Reporter::client(group.rank), group.rank, group.world_size);
  if (!memory().is_inline()) eventfd_write(memory().doorbell.fd().get(), 1);
}

void Rank::check() {
  if (const auto fault = resets_.take_fault()) raise(*fault);
}

void Rank::raise(const Error& fault) const {
  if (fault.code() != ErrorCode::kTimeout || memory().is_inline() || !watchdog_->is_daemon_away())
    throw Error(fault);
  fail(ErrorCode::kTimeout, "{}; there is no daemon: start commd, then reset", fault.what());
}

void Rank::check_call() {
  if (memory().status().stops(memory().group.rank)) watchdog_->note_failed_call();
  check();
}

void Rank::check_new_call() {
  const std::optional<Error> error = resets_.refuse_call();
  if (!error) return;
  if (memory().status().stops(memory().group.rank)) watchdog_->note_failed_call();
  raise(*error);
}

void Rank::check_steps() {
  check();
  if (const auto news = resets_.take_news()) throw Error(*news);
  if (!memory().shape.elastic) return;
  if (const auto report = mask_watch_.take_report()) throw Error(*report);
}

void Rank::require_admissible(const Capacity& capacity) {
  if (resets_.may_be_behind()) check_new_call();
  require_awake(capacity);
}

void Rank::require_awake(const Capacity& capacity) {
  if (!capacity.suspended) return;
  check();
  const bool resumed = !sequencer_.admit_other().capacity.suspended;
  if (resumed)
    throw with_context({ErrorCode::kConflict,
                        "another rank made this call while it was suspended, so it fails on all"});
  const std::string& name_space = attachment_.join.key().namespace_();
  const std::string flag = name_space == kDefaultNamespace ? "" : " --namespace " + name_space;
  throw with_context({ErrorCode::kConflict,
                      fmt::format("it is suspended; call resume(), or run `commctl{} resume {}`",
                                  flag, attachment_.name())});
}

/// Some of the call may have been enqueued, so this rank no longer knows where its peers are.
void Rank::fail_launch(const Error& error) {
  memory().report(FaultKind::kLaunchFailed);
  launcher().order_gate({GateOrder::kGuardAndFail});
  throw with_context(error);
}

CallSequencer::CallGuard Rank::admit_any_size(bool capturing) {
  return capturing ? sequencer_.admit_capture()
                   : sequencer_.admit_call([](const Capacity&) { return true; });
}

MoeContext Rank::context(const Capacity& capacity) const {
  return {capacity.shape,     memory().rank, memory().world_size, device_,
          attachment_.name(), any_shape_,    settings().shrinks};
}

AllReduceContext Rank::all_reduce_context(const Capacity& capacity) const {
  return {capacity.shape.dtype,
          device_,
          memory().rank,
          memory().world_size,
          capacity.shape.one_shot_max_bytes,
          any_dtype_,
          memory().relay.has_value()};
}

MoeOp Rank::with_loads(MoeOp op) const {
  if (any_shape_ && op.kind == OpKind::kDispatch)
    op.counts_loads = memory().counts_loads_of(op.experts);
  return op;
}

MoeOp Rank::give_outputs(const MoeOptions& options,
                         const std::function<MoeOp(const MoeContext&)>& make_op) {
  MoeCall& call = hook_->call;  // NOLINT(bugprone-unchecked-optional-access): the caller has
  try {
    const MoeOp op = as_counted(with_loads(make_op(context(sequencer_.latest()))), call.op);
    call.plan = make_plan(op, call.group, memory().share, call.arenas, true);
    call.op = op;
  } catch (const Error& error) {
    run_hook(options.stream);
    throw with_context(error);
  }
  const MoeOp op = call.op;
  if (!options.hook) end_split_call(options.stream);
  return op;
}

/// This runs even if the buffer has failed, since it is what poisons the outputs. False if a reset
/// has cut the call off.
bool Rank::run_hook(void* stream) {
  if (!hook_) return true;
  const bool capturing = launcher().is_capturing(stream);
  if (capturing && !hook_->captured)
    throw with_context(
        {ErrorCode::kConflict, "run the hook of the last call before capturing a graph"});
  Hook hook = *hook_;
  hook_.reset();
  // The graph has ended without it, and will say so when it is replayed.
  if (hook.captured && !capturing) return true;
  const CallSequencer::CallGuard guard = sequencer_.admit_other();
  const bool was_reset = !hook.captured && guard.capacity.generation != hook.generation;
  if (hook.lacks_outputs()) {
    if (!was_reset) abandon();
    return true;
  }
  if (was_reset) {
    log(attachment_.name(),
        "a reset came between a call and its hook, so its outputs are poisoned");
    launcher().poison_outputs(hook.call.op, stream);
    return false;
  }
  if (device_ == kHostDevice) {
    // Nothing has been sent, so the memory may have changed.
    try {
      require_awake(guard.capacity);
      hook.call = plan_call(memory(), guard.capacity, hook.call.op, false);
    } catch (const Error&) {
      launcher().poison_outputs(hook.call.op, stream);
      if (!guard.capacity.suspended) launcher().reject(stream);
      throw;
    }
  }
  run_moe(hook.call, Half::kReceive, stream);
  return true;
}

/// The daemon launches all members together, so no mask comes in the middle of its operations.
void Rank::run_moe(const MoeCall& call, Half half, void* stream) {
  run(call.op.kind, [&] {
    if (!launcher().run(call, half, stream)) return false;
    if (!call.op.shrinks || !call.group.elastic || call.handoff || half == Half::kSend) return true;
    MoeCall next = call;
    next.op = barrier_after(call.op);
    next.plan = make_plan(next.op, call.group, memory().share, call.arenas, false);
    if (!launcher().run(next, Half::kWhole, stream)) return false;
    next.op = retry_of(call.op);
    next.plan = call.plan;
    return launcher().run(next, Half::kWhole, stream);
  });
}

void Rank::receive(void* stream) {
  const Turn turn(*this);
  if (!hook_) launcher().follow(stream);
  end_split_call(stream);
}

void Rank::end_split_call(void* stream) {
  if (!run_hook(stream))
    throw with_context({ErrorCode::kAborted, "it was reset between a call and its hook"});
  check_call();
}

void Rank::follow(void* stream) {
  const Turn turn(*this);
  launcher().follow(stream);
}

void Rank::count_tokens(const TokenCountsOp& op, void* stream) {
  check();
  run(OpKind::kCountTokens, [&] { return launcher().run(op, stream); });
}

void Rank::reject_call(void* stream) {
  const Turn turn(*this);
  run_hook(stream);
  check_new_call();
  const CallSequencer::CallGuard guard = admit_any_size(launcher().is_capturing(stream));
  if (!guard.capacity.suspended) launcher().reject(stream);
}

void Rank::synchronize(void* stream) {
  try {
    launcher().synchronize(stream);
  } catch (...) {
    if (Interruption::has_happened()) abandon();
    throw;
  }
}

bool Rank::finish_calls() {
  try {
    run_hook(nullptr);
  } catch (const Error& error) {
    Interruption::rethrow();
    log(error.what());
  }
  return launcher().drain();
}

std::shared_ptr<std::byte> Rank::allocate(std::int64_t bytes) {
  check();
  const CallSequencer::CallGuard guard = sequencer_.admit_other();
  require_awake(guard.capacity);
  try {
    std::shared_ptr<std::byte> block = memory().arena->allocate(bytes, guard.capacity.arena_bytes);
    memory().publish_memory_in_use();
    return block;
  } catch (const Error& error) {
    throw with_context(error);
  }
}

std::shared_ptr<std::byte> Rank::view_peer(int peer, const void* own, std::int64_t bytes) {
  check();
  const CallSequencer::CallGuard guard = sequencer_.admit_other();
  require_awake(guard.capacity);
  try {
    if (memory().relay) fail_invalid("a buffer that NCCL relays shares no weights");
    require_range("the rank", peer, 0, memory().group.world_size - 1);
    Mapping& arena = memory().arena->mapping();
    const auto offset = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(own) -
                                                  reinterpret_cast<std::uintptr_t>(arena.base()));
    if (offset < 0 || bytes < 0 || offset > guard.capacity.arena_bytes - bytes)
      fail_invalid("the expert weights are not in the buffer's arena");
    if (peer == memory().group.rank) return {memory().arena, arena.base() + offset};
    const std::shared_ptr<Mapping>& theirs = memory().peer_arenas.at(peer);
    if (!theirs)
      fail_invalid("under daemon launch, reading another rank's weights needs shared_arenas");
    memory().viewed_bytes = std::max(memory().viewed_bytes.load(), offset + bytes);
    // A forked child inherits the view but not the memory.
    return {std::make_shared<ChildAction>(
                [theirs, end = offset + bytes] { theirs->cover_in_child(end); }),
            theirs->base() + offset};
  } catch (const Error& error) {
    throw with_context(error);
  }
}

void Rank::read_mask(const Tensor& masked, void* stream) {
  std::byte* data = inspect([&](const MoeContext& context) {
    if (memory().relay) fail_invalid("a buffer that NCCL relays masks no rank, and has no mask");
    return checked_data("out", masked, context.device, {DType::kInt32}, 1, context.world_size);
  });
  launcher().read_mask(reinterpret_cast<std::int32_t*>(data), stream);
}

void Rank::replace_tables(const ExpertTables& tables, const ReplicaLists& replicas, void* stream) {
  check();
  const std::vector<FilledTable> filled = inspect([&](const MoeContext& context) {
    if (launcher().is_capturing(stream))
      fail(ErrorCode::kConflict, "tables cannot be replaced during graph capture");
    return fill_tables(context, ~memory().status().rank_mask().masked_ranks(), tables, replicas);
  });
  for (const FilledTable& table : filled) launcher().write(table.data, table.values, stream);
}

void Rank::set_timeout(double timeout_s) const {
  store_sys(memory().own_status().timeout_ns, to_nanoseconds("timeout", timeout_s));
}

void Rank::stop() {
  control_thread_.reset();
  watchdog_.reset();
  // In the page too, for when there is no daemon to tell.
  std::atomic_ref(memory().status().departed) |= only(memory().group.rank);
  if (!memory().live_graphs.is_empty()) launcher().order_gate({GateOrder::kGuardAndFail});
  attachment_.launcher.reset();
}

void Rank::leave() {
  stop();
  release(std::move(attachment_.memory));
  attachment_.lease->leave();
}

Checkpoint Rank::leave_for_checkpoint() {
  stop();
  Checkpoint kept{
      attachment_.memory, attachment_.membership,
      first_ranks(memory().group.world_size) & ~memory().status().rank_mask().masked_ranks(),
      attachment_.socket, attachment_.settings};
  kept.settings.launch = kept.membership.launch();
  kept.settings.timeout_ns = load_sys(memory().own_status().timeout_ns);
  memory().arena->unpin_dropped();
  memory().detach();
  attachment_.lease->leave();
  return kept;
}

}  // namespace commd::client
