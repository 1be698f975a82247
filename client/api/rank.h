#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "client/control/change_request.h"
#include "client/control/control_thread.h"
#include "client/ops/all_reduce_operands.h"
#include "client/ops/moe_operands.h"
#include "client/ops/moe_tables.h"
#include "kernels/core/trace_range.h"

namespace commd::client {

/// An open buffer as one rank's calls see it. Its errors name the buffer. Thread-safe.
class Rank {
 public:
  explicit Rank(const AttachParameters& parameters);

  /// `make_op(site)` gives the call's valid operation, or throws.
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

  /// `make_op(site)` gives the call's valid operation, or throws. Ranks need not plan MoE calls for
  /// the same capacity, so each takes its latest.
  template <class MakeOp>
  MoeOp call_moe(const MoeOptions& options, MakeOp make_op) {
    const Turn turn(*this);
    run_hook(options.stream);
    check_new_call();
    const bool capturing = launcher().is_capturing(options.stream);
    const CallSequencer::CallGuard guard = admit_any_size(capturing);
    require_admissible(guard.capacity);
    const MoeCall call = [&] {
      try {
        const Capacity capacity = sequencer_.latest();
        // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): a MoeOp keeps nothing of its site
        MoeOp op = make_op(context(capacity));
        if (any_shape_ && op.kind == OpKind::kDispatch)
          op.counts_loads = memory().counts_loads_of(op.experts);
        return plan_call(memory(), capacity, op, options.hook);
      } catch (const Error& error) {
        launcher().reject(options.stream);
        throw with_context(error);
      }
    }();
    run(call.op.kind, [&] {
      return launcher().run(call, options.hook ? Half::kSend : Half::kWhole, options.stream);
    });
    if (options.hook) hook_ = Hook{call, guard.capacity.generation, capturing};
    return call.op;
  }

  /// For what involves no other rank. Returns `use(site)`.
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
  /// Throws if no operation can succeed.
  void check();
  /// Also throws, once, if a mask may have spoiled a step or an operator has cleared a fault. A
  /// call must not, since then this rank would be a call behind the others.
  void check_steps();
  void set_timeout(double timeout_s) const;

  void resize(const NewSizes& sizes);
  void suspend();
  void resume();
  std::vector<Stop> reset(const ResetOptions& options);
  [[nodiscard]] std::vector<Stop> stops() { return resets_.stops(); }

  // rank_members.cc: for an elastic buffer.
  [[nodiscard]] Members members() const;
  void change_members(std::span<const int> add, std::span<const int> remove,
                      std::optional<double> timeout_s);
  void mask(std::span<const int> ranks);
  void read_mask(const Tensor& masked, void* stream);
  void replace_tables(const ExpertTables& tables, const ReplicaLists& replicas, void* stream);

  /// `peer`'s memory that lies in its arena as `own` does in this rank's.
  std::shared_ptr<std::byte> view_peer(int peer, const void* own, std::int64_t bytes);

  /// Runs any hook, and waits for the process's GPU work. False if it cannot, because a graph is
  /// being captured. No other thread may be in a call.
  bool finish_calls();
  /// After finish_calls(), and before the destructor. Otherwise the rank counts as lost.
  void leave();

  [[nodiscard]] v1::BufferSpec spec() { return control_thread_->spec(); }
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] bool shares_gpu() const { return memory().share.ranks_per_gpu > 1; }
  [[nodiscard]] Launch launch() const {
    return memory().is_inline() ? Launch::kInline : Launch::kDaemon;
  }

 private:
  /// A call that has been sent and not received.
  struct Hook {
    MoeCall call;
    std::uint64_t generation;
    bool captured;
  };

  using Lock = std::unique_lock<std::timed_mutex>;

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

  Lock lock_launches();
  [[nodiscard]] Launcher& launcher() const { return *attachment_.launcher; }
  [[nodiscard]] RankMemory& memory() const { return *attachment_.memory; }
  [[nodiscard]] Error with_context(const Error& error) const;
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
  bool run_hook(void* stream);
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

  template <class Request>
  void let_go(std::span<const int> ranks, Request request);
  void finish_own_work(const char* request);
  Requester requester(std::uint64_t timeout_ns);
  Requester requester();

  Attachment attachment_;
  const int device_;
  const std::uint64_t group_id_;
  const bool any_dtype_;
  const bool any_shape_;
  std::timed_mutex launch_mutex_;
  std::optional<Hook> hook_;
  CallSequencer sequencer_;
  MaskWatch mask_watch_;
  ResetNews resets_;
  std::unique_ptr<Watchdog> watchdog_;
  std::unique_ptr<ControlThread> control_thread_;
};

}  // namespace commd::client
