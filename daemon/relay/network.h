#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "daemon/relay/ends.h"

namespace commd::daemon {

/// A step between the nodes has failed, and it is not known whose fault that is.
class Cut : public Error {
 public:
  Cut(const std::string& message, Clock::time_point deadline)
      : Error(ErrorCode::kUnavailable, message), deadline(deadline) {}

  Clock::time_point deadline;  ///< Of the step.
};

/// A buffer's communicators: a rail for each lane between the islands, and one between the daemons.
/// Every wait has a deadline, and throws Cut.
class Network {
 public:
  /// `most_bytes` is the most that a node says in a round. Every wait for another node calls
  /// `go_on`, which may throw to give up.
  Network(const Site& site, std::int64_t most_bytes, std::function<void()> go_on);

  /// All nodes call this at once, with an id for each lane. MoE needs `sends`.
  void connect(std::span<const nccl::UniqueId> ids, bool sends);
  /// Cuts off all that runs, without waiting.
  void abort() { ends_.abort(); }
  /// Restarts the timeout of the step that is under way, while another node is paused. That has a
  /// limit, since a step that waits keeps this daemon from mapping and freeing memory.
  void allow_for_pause();

  /// A round, in two steps, of which the second returns what every node said, in order. All must
  /// say as many of their own_words().
  void speak(std::int64_t bytes);
  std::span<const std::byte> listen();
  [[nodiscard]] std::byte* own_words() const { return words_->host(); }
  [[nodiscard]] std::byte* own_on_device() const { return words_->device(); }
  [[nodiscard]] const std::byte* heard_on_device() const { return words_->device() + most_bytes_; }

  /// Runs `calls(local rank, rail)` for all ranks. They may take `allowance` more than other steps.
  void cross(const std::function<void(int, const nccl::Communicator&)>& calls,
             Clock::duration allowance);
  /// Waits for the local work on the ranks' queues, which needs no other node.
  void await_queues() const;
  [[nodiscard]] const Queue& queue(int rank) const { return queues_.at(rank); }

 private:
  /// Throws its errors as Cut.
  void attempt(const std::function<void()>& step) const;
  void await(const std::function<bool()>& done) const;
  [[nodiscard]] bool are_rails_ready() const;
  /// For a step that launches kernels.
  void begin_step(Clock::duration patience);
  void finish_step(const std::function<bool()>& done);

  const Site& site_;
  std::function<void()> go_on_;
  std::vector<Queue> queues_;
  Queue round_queue_;
  std::int64_t most_bytes_;
  std::shared_ptr<Pinned> words_;  // This node's, and then every node's.
  std::size_t spoken_bytes_ = 0;
  Clock::time_point deadline_;
  Clock::time_point latest_deadline_;  // That allow_for_pause() may give the step.
  bool has_crossed_ = false;
  int first_rail_ = 0;
  /// Each rank's, the daemons', and any rails that were split from the first. They go before their
  /// kernels' memory.
  Ends ends_;
};

}  // namespace commd::daemon
