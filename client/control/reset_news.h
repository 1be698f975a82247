#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/memory/rank_memory.h"
#include "commd/buffer.h"

namespace commd::client {

/// What a rank's caller is to learn of a reset. Thread-safe.
///
/// Callers of reset() start again together, and get an account of where each had stopped. An
/// operator's reset comes between any two calls. So each rank then fails calls until it has made as
/// many as the foremost, and a rank that has seen no sign of the fault fails at least one.
class ResetNews {
 public:
  /// `revision` is that of the rank's join, which for a replacement is a reset.
  ResetNews(std::string name, RankMemory& memory, std::uint64_t revision);

  /// The buffer's fault, for the caller.
  std::optional<Error> take_fault();
  /// That, or any other reason to fail a call that has not reached the gate. It counts the call.
  std::optional<Error> refuse_call();
  [[nodiscard]] bool may_be_behind() const { return may_be_behind_; }
  /// Once, if an operator has cleared a fault that the caller was never thrown.
  std::optional<Error> take_news();
  [[nodiscard]] std::vector<Stop> stops();
  /// For as long as the caller is in reset().
  void set_step(std::optional<std::int64_t> step);

  /// For a rank that the reset `revision` has drained at `gate state`.
  void record_stop(std::uint64_t revision, GateState gate_state);
  /// Once that reset has been taken.
  void note_reset(std::uint64_t revision, bool by_operator);

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// Waits for the records of other nodes. Throws if the buffer fails meanwhile.
  void await_records(Lock& lock);
  void read_records();
  void show_whether_behind();
  [[nodiscard]] Error describe_reset() const;

  const std::string name_;
  RankMemory& memory_;
  std::atomic<bool> may_be_behind_ = false;
  std::atomic<bool> has_news_ = false;
  std::mutex mutex_;
  std::uint64_t revision_;  // Of the last reset.
  bool by_operator_ = false;
  bool has_records_ = false;
  bool has_thrown_ = false;        // Since the last reset.
  std::int64_t failed_calls_ = 0;  // Likewise. It starts below 0 if the rank is behind.
  std::string fault_;              // As it was when the rank was drained.
  std::optional<std::int64_t> step_;
  std::vector<Stop> stops_;
};

}  // namespace commd::client
