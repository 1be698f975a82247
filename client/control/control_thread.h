#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "client/control/attachment.h"
#include "client/control/reset_news.h"
#include "client/control/watchdog.h"
#include "client/memory/call_sequencer.h"
#include "client/memory/pending_remap.h"

namespace commd::client {

/// A thread that does a rank's part of whatever the daemon does to its buffer, so that a worker
/// which only replays graphs takes part too. It also finds the next daemon when one goes. While it
/// runs, the attachment's lease, membership and mappings are its alone.
class ControlThread {
 public:
  ControlThread(Attachment& attachment, CallSequencer& sequencer, Watchdog& watchdog,
                MaskWatch& rank_mask, ResetNews& resets);

  [[nodiscard]] v1::BufferSpec spec();
  /// Why no daemon will ever change the buffer again, if that is so.
  [[nodiscard]] std::optional<Error> cut_off_reason();

 private:
  using Prepare = v1::AttachResponse::Prepare;

  /// A change that waits for its decision.
  struct Pending {
    Prepare step;
    Clock::time_point deadline;
    bool resets = false;
    GateState gate_state{};  // When it was drained.
    bool failed_gate = false;
    std::unique_ptr<PendingRemap> remap{};
  };

  void run(const std::stop_token& stop);
  void retire(const std::stop_token& stop);
  void follow(const v1::AttachResponse& step);
  void prepare(Pending& change, v1::AttachRequest::Prepared& answer);
  bool drain(Pending& change);
  v1::AttachRequest::Held hold();
  void follow_mask();
  void settle();
  void apply(Pending& change);
  void open_gate();
  bool release_destroyed();
  bool reattach(const std::stop_token& stop);
  void cut_off(const Error& reason);
  void refuse_calls();

  Attachment& attachment_;
  RankMemory& memory_;
  Launcher& launcher_;
  CallSequencer& sequencer_;
  Watchdog& watchdog_;
  MaskWatch& mask_watch_;
  ResetNews& resets_;
  std::optional<Pending> pending_;
  std::uint64_t drained_operation_ = 0;
  bool guarded_;
  bool destroyed_ = false;  // Or masked, which is the same to this rank.
  bool must_release_ = false;

  std::mutex mutex_;
  v1::BufferSpec spec_;
  std::optional<Error> cut_off_;
  std::jthread thread_;
};

}  // namespace commd::client
