#pragma once

#include <condition_variable>
#include <mutex>

#include "daemon/relay/launch_order.h"
#include "daemon/relay/network.h"
#include "daemon/relay/round.h"

namespace commd::daemon {

/// Serves one generation of a relayed buffer on this node, with a thread of its own.
///
/// The daemons meet in rounds: when one has an operation, and else at a heartbeat. So none puts an
/// operation on the rails that another has not got, and a node that is silent has failed.
class RelayedBuffer final : private Trip, public std::enable_shared_from_this<RelayedBuffer> {
 public:
  /// What is left of one that has been stopped. Freeing the lanes may wait for its kernels.
  struct Remains {
    std::shared_ptr<const RelayedBuffer> span;
    std::shared_ptr<const Lanes> lanes;
  };

  struct Start {
    Site site;
    std::string name;
    /// Words for all that the nodes must agree on.
    std::string terms;
    std::shared_ptr<const Page> page;
    std::shared_ptr<const Lanes> lanes;  ///< Null while it is suspended.
    std::unique_ptr<Rendezvous> rendezvous;
    Clock::time_point deadline;  ///< For the other nodes to join.
    Remains earlier;             ///< Of the generation before.
    std::uint64_t revision;      ///< Of the join or reset that starts it.
  };

  RelayedBuffer(Start start, LaunchOrder& order);
  /// Blocks unless has_ended().
  ~RelayedBuffer() override;
  RelayedBuffer(const RelayedBuffer&) = delete;
  RelayedBuffer& operator=(const RelayedBuffer&) = delete;

  /// From when this returns, it touches neither the page nor any operand. It tells the other nodes
  /// in its own time.
  Remains stop();
  [[nodiscard]] bool has_ended() const { return ended_; }
  /// If it never will be, the buffer fails.
  [[nodiscard]] bool is_linked() const { return linked_; }
  [[nodiscard]] std::int64_t sent_bytes() const { return sent_bytes_; }

  /// Waits until every node has come here with the same `topic`, and throws if one does not by the
  /// deadline. Returns at once if the buffer has failed. One caller at a time.
  void meet(const std::string& topic, Clock::time_point deadline);
  /// Between two operations, asks `decide`; if it agrees, the next has `lanes`.
  bool hand_over(std::shared_ptr<const Lanes> lanes, const std::function<bool()>& decide);
  void fail_buffer(const Error& error);

 private:
  struct Ballot {
    std::string topic;
    Clock::time_point deadline;
    bool cast = false;
    bool counted = false;
    std::optional<Error> refusal{};
  };

  /// The span ends with no fault, since this node or that one is done with it.
  struct Closed : std::exception {
    explicit Closed(int node) : node(node) {}
    int node;
  };

  /// Every node knows of the fault.
  struct Told : Error {
    explicit Told(const Error& error) : Error(error) {}
  };

  void run();
  void outwait_earlier();
  void link();
  void show_stops();
  void serve();
  void link_and_serve();
  bool read_posts();
  [[nodiscard]] bool is_heartbeat_due() const;
  bool try_turn(bool wants);
  void take_turn();
  void end_turn();
  void open_round(Standing::State state, std::span<const RankClaim> claims = {});
  void close_round();
  void say_last(Standing::State state);
  void write_outputs(const std::function<void(int)>& write);
  void count_ballots();
  void inquire(const std::optional<Error>& known, const Cut& cut);
  void outlive(int node);
  void require_sound();
  void pass_on_findings();
  void write_note(const std::string& text);

  [[nodiscard]] const Lanes& lanes() const override { return *in_use_; }
  [[nodiscard]] const Post& post(int local) const override { return posts_.at(local); }
  [[nodiscard]] const Queue& queue(int local) const override { return network_->queue(local); }
  [[nodiscard]] std::uint64_t operation() const override { return operation_; }
  void settle() override;
  std::span<const RankClaim> agree(std::span<const RankClaim> own,
                                   std::int64_t cargo_bytes) override;
  [[nodiscard]] std::span<std::byte> cargo() const override { return network_->cargo(); }
  [[nodiscard]] const std::byte* cargo_of(int node) const override {
    return network_->heard_on_device() + round_.cargo_offset(node);
  }
  void cross(const Calls& calls, Traffic traffic, std::optional<std::uint64_t> key) override;
  void deliver(const std::function<void(int)>& write) override;

  Start start_;
  const Site& site_;
  SharedPage& page_;

  // The thread's own.
  std::unique_ptr<LaunchOrder::Seat> seat_;
  std::unique_ptr<Network> network_;
  Round round_;
  std::shared_ptr<const Lanes> in_use_;
  std::vector<Post> posts_;
  std::uint64_t operation_ = 1;
  bool in_turn_ = false;
  std::int64_t cargo_bytes_ = 0;  // Of every node's next round: what the last operation needed.
  std::optional<Error> own_fault_;
  bool crossed_ = false;
  bool rounds_next_ = false;  // Whether the other nodes' next step is a round.
  Clock::time_point last_round_;
  Clock::time_point last_pass_;  // Of a turn with no operation.

  /// Held for every write to the page or to an operand. It guards these and Start::lanes.
  std::recursive_mutex mutex_;
  std::condition_variable_any counted_;
  bool stopped_ = false;
  bool has_new_lanes_ = false;
  std::optional<Error> last_fault_;
  std::optional<Ballot> ballot_;
  std::optional<int> closed_by_;

  std::atomic<bool> linked_ = false;
  std::atomic<bool> ended_ = false;
  std::atomic<std::int64_t> sent_bytes_ = 0;
  std::jthread thread_;
};

}  // namespace commd::daemon
