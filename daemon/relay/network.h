#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "daemon/relay/ends.h"
#include "daemon/relay/ports.h"
#include "daemon/relay/replays.h"
#include "daemon/relay/witness.h"

namespace commd::daemon {

/// A step between the nodes has failed, and it is not known whose fault that is.
class Cut : public Error {
 public:
  Cut(const std::string& message, Clock::time_point deadline)
      : Error(ErrorCode::kUnavailable, message), deadline(deadline) {}

  Clock::time_point deadline;  ///< By which every sound node will have noticed.
};

/// A span's communicators: one between the daemons, and a rail for each lane between the islands.
/// Every wait has a deadline, and throws Cut.
class Network {
 public:
  /// `most_bytes` is the most that a node says in a round.
  Network(const Site& site, std::int64_t most_bytes);
  ~Network();
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  /// Returns when all nodes have come, and launches nothing. `go_on` may throw to give up.
  void gather_nodes(Clock::time_point deadline, const std::function<void()>& go_on);
  /// The first round, which starts to link the rails. Returns the latest `time` of any node. Throws
  /// kMismatch unless all have the same `terms`.
  std::uint64_t greet(const std::string& terms, std::uint64_t time);
  /// Never blocks.
  [[nodiscard]] bool has_rails() const;
  /// Once every node has them.
  void close_rendezvous() { rendezvous_.reset(); }

  /// A round, in two steps, of which the second returns what every node said, in order. All must
  /// say as much, and `own` must last until then.
  void speak(std::span<const std::byte> own);
  std::span<const std::byte> listen();
  [[nodiscard]] const std::byte* heard_on_device() const { return words_.device() + most_bytes_; }
  [[nodiscard]] std::span<std::byte> cargo() const { return cargo_in(words_.device()); }
  [[nodiscard]] std::span<const std::byte> cargo_on_host() const { return cargo_in(words_.host()); }

  /// Starts `calls(local rank, rail)` for all ranks, and returns when they are launched. They may
  /// take `allowance` more than other steps. Calls with the same `key` are the same on every node.
  void launch(const std::function<void(int, const nccl::Communicator&)>& calls,
              std::optional<std::uint64_t> key, Clock::duration allowance);
  /// For when the ranks' memory has moved, which it does on all nodes at once.
  void forget_keys() { rail_replays_ = std::vector<Replays>(site_.ranks()); }
  void awaitrails();
  /// Waits for the local work on the ranks' queues, which needs no other node.
  void await_queues() const;
  [[nodiscard]] const Queue& queue(int rank) const { return queues_.at(rank); }

  /// Cuts off all that runs, and then does Witness::inquire().
  void inquire(const std::optional<Error>& known, const Cut& cut,
               const std::function<void(const Error&)>& found);

 private:
  [[nodiscard]] std::span<std::byte> cargo_in(std::byte* words) const {
    return {words + (1 + site_.nodes) * most_bytes_,
            static_cast<std::size_t>(site_.most_cargo_bytes())};
  }
  /// Throws its errors as Cut.
  void attempt(const std::function<void()>& step) const;
  void await(const std::function<bool()>& done) const;
  [[nodiscard]] bool are_rails_ready() const;
  void set_deadline(Clock::duration patience);
  void finish_step(const std::function<bool()>& done);
  void abort();

  const Site& site_;
  Queue control_queue_;
  std::vector<Queue> queues_;
  std::int64_t most_bytes_;
  Pinned words_;  // This node's, then every node's, and then room to make cargo in.
  std::span<const std::byte> spoken_;
  Clock::time_point deadline_;
  bool has_launched_ = false;
  Clock::time_point rails_deadline_;
  std::optional<Rendezvous> rendezvous_;
  std::optional<Witness> witness_;
  Ends ends_;
  int control_ = 0;
  std::vector<int> rails_;  // Each rank's end.
  Replays control_replays_;
  std::vector<Replays> rail_replays_;
};

}  // namespace commd::daemon
