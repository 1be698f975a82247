// What a resize, suspend, resume or reset would do to a buffer, and what stands in its way.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/buffer/managed_buffer.h"

namespace commd::daemon {

/// How long an operator's request waits for a blocker that may pass.
inline constexpr std::chrono::milliseconds kOperatorsTimeout{1000};

struct Change {
  enum Kind : std::uint8_t { kResize, kSuspend, kResume, kReset };

  Kind kind = kResize;
  v1::ChangeOptions options{};
  v1::ResizeBufferRequest sizes{};  ///< Its key and options do not count.
  /// For a reset that changes an elastic buffer's members.
  RankSet add = 0;
  RankSet remove = 0;
  /// If set, it adds those masked ranks whose workers join again within this time.
  std::optional<std::chrono::milliseconds> readmit_within{};
  // For a reset.
  std::string join_token{};
  std::string group_token{};

  [[nodiscard]] bool is_collective() const {
    return options.has_participant() && !sizes.grow_only();
  }
  /// A worker's reset(). It meets the others even if the buffer is sound.
  [[nodiscard]] bool is_joint_reset() const {
    return kind == kReset && is_collective() && (add | remove) == 0 && !readmit_within;
  }
  /// For adding ranks, force only vouches that the workers are between steps.
  [[nodiscard]] bool may_fail_traffic() const { return options.force() && add == 0; }
  /// "suspend", or "resize to max_tokens 8192"
  [[nodiscard]] std::string label() const;
};

struct Outcome {
  v1::Buffer buffer;
  v1::ChangeReport report;
};

struct ChangePlan {
  bool needed = false;
  /// No operation may be running or queued.
  bool drains = false;
  v1::Record record;
  v1::Layout layout;
  /// The ranks that get a new worker.
  RankSet incoming = 0;
};

/// Gives it the sizes that its workers had before a checkpoint, as their own resize would.
void restore_sizes(v1::Record& record, const v1::BufferSpec& earlier);

/// Throws kInvalidArgument if the resulting spec is not valid.
ChangePlan plan_change(const ManagedBuffer& buffer, const Change& change, std::int64_t granularity);

struct Blocker {
  enum Kind : std::uint8_t {
    kTraffic,  ///< Force overcomes it by failing the traffic.
    kPassing,  ///< It may be gone in a moment.
    kLasting,
  };

  Kind kind;
  std::string text;
};
using Blockers = std::vector<Blocker>;

/// From what the daemon can see without disturbing the workers. Needs a group.
Blockers find_blockers(const ManagedBuffer& buffer, const Change& change, const ChangePlan& plan);

/// Throws kOutOfMemory if a region would outgrow the addresses that a worker has for it.
void require_addresses(const WorkerGroup& group, const ChangePlan& plan);

/// Those about graphs and arena tensors, which are final once the workers hold their calls.
Blockers find_memory_in_use(const ManagedBuffer& buffer, const Change& change,
                            const ChangePlan& plan);

/// For a change of the workers' own, which a persistent buffer's next job must not inherit. Notes
/// in `after` what the buffer goes back to when they have left.
void keep_operators_state(const v1::Record& before, v1::Record& after);

}  // namespace commd::daemon
