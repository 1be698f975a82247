#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "client/control/buffer_control.h"
#include "client/ops/all_reduce_operands.h"
#include "client/ops/moe_operands.h"
#include "client/ops/moe_tables.h"
#include "kernels/core/trace_range.h"

namespace commd::client {

/// An open buffer as one rank's calls see it. Its errors name the buffer. Thread-safe.
class Rank final : public BufferControl::Calls {
 public:
  explicit Rank(const AttachParameters& parameters);

  /// `make_op(context)` gives the call's valid operation, or throws.
  template <class MakeOp>
  void call(void* stream, MakeOp make_op) {
    const Turn turn(*this);
    check_new_call();
    const auto fits = [&](const Capacity& capacity) {
      try {
        return launcher().fits(make_op(all_reduce_context(capacity)), capacity);
      } catch (const Error&) {
        return true;
      }
    };
    const CallSequencer::CallGuard guard =
        launcher().is_capturing(stream) ? sequencer_.admit_capture() : sequencer_.admit_call(fits);
    require_admissible(guard.capacity);
    AllReduceOp op;
    try {
      op = make_op(all_reduce_context(guard.capacity));
    } catch (const Error& error) {
      launcher().reject(stream);
      throw with_context(error);
    }
    run(op.kind, [&] { return launcher().run(op, guard.capacity, stream); });
  }

  /// `make_op(context)` gives the call's valid operation, or throws. Ranks need not plan MoE calls
  /// for the same capacity, so each takes its latest.
  template <class MakeOp>
  MoeOp call_moe(const MoeOptions& options, MakeOp make_op) {
    const Turn turn(*this);
    if (hook_ && hook_->lacks_outputs()) return give_outputs(options, make_op);
    run_hook(options.stream);
    check_new_call();
    const bool capturing = launcher().is_capturing(options.stream);
    const CallSequencer::CallGuard guard = admit_any_size(capturing);
    require_admissible(guard.capacity);
    const MoeCall call = [&] {
      try {
        const Capacity capacity = sequencer_.latest();
        // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): a MoeOp keeps nothing of its
        // context
        return plan_call(memory(), capacity, with_loads(make_op(context(capacity))), options.hook);
      } catch (const Error& error) {
        launcher().reject(options.stream);
        throw with_context(error);
      }
    }();
    run_moe(call, options.hook ? Half::kSend : Half::kWhole, options.stream);
    if (options.hook) hook_ = Hook{call, guard.capacity.generation, capturing};
    return call.op;
  }

  /// For what involves no other rank. Returns `use(context)`.
  template <class Use>
  auto inspect(Use use) {
    try {
      return use(context(sequencer_.latest()));
    } catch (const Error& error) {
      throw with_context(error);
    }
  }

  void receive(void* stream);
  void follow(void* stream);
  void count_tokens(const TokenCountsOp& op, void* stream);

  void reject_call(void* stream);
  void synchronize(void* stream);
  /// For the Interruption of a call that is blocked.
  void note_long_wait();
  /// Fails the buffer, for a rank that has given up a call and so is out of step.
  void abandon() const;
  std::shared_ptr<std::byte> allocate(std::int64_t bytes);
  void check() override;
  /// Also throws, once, if a mask may have spoiled a step or an operator has cleared a fault. A
  /// call must not, since then this rank would be a call behind the others.
  void check_steps();
  void set_timeout(double timeout_s) const;

  BufferControl& control() { return control_; }
  [[nodiscard]] std::vector<Stop> stops() { return resets_.stops(); }

  void read_mask(const Tensor& masked, void* stream);
  void replace_tables(const ExpertTables& tables, const ReplicaLists& replicas, void* stream);

  /// `peer`'s memory that lies in its arena as `own` does in this rank's.
  std::shared_ptr<std::byte> view_peer(int peer, const void* own, std::int64_t bytes);

  bool finish_calls() override;
  /// After finish_calls(), and before the destructor. Otherwise the rank counts as lost.
  void leave();
  /// In place of that, for a rank that will come back at the same addresses.
  Checkpoint leave_for_checkpoint();

  [[nodiscard]] v1::BufferSpec spec() { return control_thread_->spec(); }
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] const Settings& settings() const { return attachment_.settings; }
  [[nodiscard]] bool shares_gpu() const { return memory().share.ranks_per_gpu > 1; }
  /// A count that a mask has spoiled gives no sizes, so an elastic buffer counts apart.
  [[nodiscard]] bool counts_within_dispatch() const {
    return device_ != kHostDevice && memory().is_inline() && !memory().shape.elastic;
  }
  [[nodiscard]] Launch launch() const {
    return memory().is_inline() ? Launch::kInline : Launch::kDaemon;
  }

 private:
  /// A call that has been sent and not received.
  struct Hook {
    MoeCall call;
    std::uint64_t generation;
    bool captured;

    [[nodiscard]] bool lacks_outputs() const { return call.op.sizing == Sizing::kCounting; }
  };

  /// An operation's hold on the launch mutex. One that is interrupted abandons the buffer.
  class Turn {
   public:
    explicit Turn(Rank& rank) : watch_{rank}, lock_(rank.lock_launches()) {}

   private:
    struct Watch {
      Rank& rank;
      ~Watch() {
        if (Interruption::has_happened()) rank.abandon();
      }
    } watch_;
    Lock lock_;
  };

  Lock lock_launches() override;
  /// Ends its threads, and tells its peers.
  void stop();
  [[nodiscard]] Launcher& launcher() const { return *attachment_.launcher; }
  [[nodiscard]] RankMemory& memory() const { return *attachment_.memory; }
  [[nodiscard]] Error with_context(const Error& error) const {
    return attachment_.with_context(error);
  }
  [[noreturn]] void raise(const Error& fault) const;
  /// check(), for an operation.
  void check_call();
  /// The same, before it has reached the gate.
  void check_new_call();
  /// For a call that has been let through the sequencer, where a change may have held it.
  void require_admissible(const Capacity& capacity);
  void require_awake(const Capacity& capacity);
  CallSequencer::CallGuard admit_any_size(bool capturing);
  [[nodiscard]] MoeContext context(const Capacity& capacity) const;
  [[nodiscard]] AllReduceContext all_reduce_context(const Capacity& capacity) const;
  [[nodiscard]] MoeOp with_loads(MoeOp op) const;
  /// Ends a dispatch whose send half has counted.
  MoeOp give_outputs(const MoeOptions& options,
                     const std::function<MoeOp(const MoeContext&)>& make_op);
  void run_moe(const MoeCall& call, Half half, void* stream);
  bool run_hook(void* stream);
  void end_split_call(void* stream);
  [[noreturn]] void fail_launch(const Error& error);

  template <class Enqueue>
  void run(OpKind kind, Enqueue enqueue) {
    const TraceRange range(kind);
    try {
      if (enqueue()) return;
    } catch (const Error& error) {
      fail_launch(error);
    }
    check_call();
  }

  Attachment attachment_;
  const int device_;
  const bool any_dtype_;
  const bool any_shape_;
  std::timed_mutex launch_mutex_;
  std::optional<Hook> hook_;
  CallSequencer sequencer_;
  MaskWatch mask_watch_;
  ResetNews resets_;
  const std::uint64_t group_id_;  ///< Read before the control thread may replace the membership.
  std::unique_ptr<Watchdog> watchdog_;
  std::unique_ptr<ControlThread> control_thread_;
  BufferControl control_;
};

}  // namespace commd::client
