#pragma once

#include <mutex>

#include "client/control/control_thread.h"

namespace commd::client {

/// It has no key yet.
v1::ResizeBufferRequest resize_request(const NewSizes& sizes);

/// A rank's own requests to change its buffer: its size, its state and its members. The daemon
/// decides, and the ControlThread applies the result. Thread-safe.
class BufferControl {
 public:
  /// What a change needs of the rank's operations.
  class Calls {
   public:
    using Lock = std::unique_lock<std::timed_mutex>;

    /// No operation starts while the lock is held.
    virtual Lock lock_launches() = 0;
    /// Runs any hook, and waits for the process's GPU work. False if it cannot, because a graph is
    /// being captured. No other thread may be in a call.
    virtual bool finish_calls() = 0;
    /// Throws if no operation can succeed.
    virtual void check() = 0;

   protected:
    ~Calls() = default;
  };

  BufferControl(Calls& calls, Attachment& attachment, std::uint64_t group_id,
                CallSequencer& sequencer, ControlThread& control_thread, MaskWatch& mask_watch,
                ResetNews& resets)
      : calls_(calls),
        attachment_(attachment),
        group_id_(group_id),
        sequencer_(sequencer),
        control_thread_(control_thread),
        mask_watch_(mask_watch),
        resets_(resets) {}

  void resize(const NewSizes& sizes);
  void suspend();
  void resume();
  std::vector<Stop> reset(const ResetOptions& options);

  // For an elastic buffer.
  [[nodiscard]] Members members() const;
  void change_members(std::span<const int> add, std::span<const int> remove,
                      std::optional<double> timeout_s);
  /// False if this rank is the one that is masked, and so must join again.
  bool readmit(std::uint64_t wait_ns);
  void mask(std::span<const int> ranks);

 private:
  [[nodiscard]] RankMemory& memory() const { return *attachment_.memory; }
  template <class Request>
  void let_go(std::span<const int> ranks, Request request);
  void finish_own_work(const char* request);
  /// Makes a request, which outlasts a restart of the daemon. By default it has the rank's timeout.
  template <class Method, class Request>
  void ask(Method method, Request request, std::optional<std::uint64_t> timeout_ns = {});

  Calls& calls_;
  Attachment& attachment_;
  const std::uint64_t group_id_;
  CallSequencer& sequencer_;
  ControlThread& control_thread_;
  MaskWatch& mask_watch_;
  ResetNews& resets_;
};

}  // namespace commd::client
