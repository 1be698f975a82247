#pragma once

#include <mutex>

#include "daemon/relay/coordinator.h"
#include "daemon/relay/network.h"
#include "daemon/relay/node_link.h"
#include "daemon/relay/round.h"

namespace commd::daemon {

/// Serves one generation of a relayed buffer on this node, with a thread of its own.
///
/// A node begins a round as soon as its ranks have posted, so none puts an operation on the rails
/// that another has not got. If the round lasts, the node asks the others over its NodeLink to end
/// it, and from then on waits with no kernel until all are ready.
class RelayedBuffer final : private Trip, public std::enable_shared_from_this<RelayedBuffer> {
 public:
  struct Start {
    Site site;
    std::string name;
    /// Words for all that the nodes must agree on.
    std::string terms;
    bool has_moe;
    std::shared_ptr<const Page> page;
    std::shared_ptr<const Lanes> lanes;        ///< Null while it is suspended.
    Clock::time_point deadline;                ///< For the other nodes to join.
    std::uint64_t revision;                    ///< Of the join or reset that starts it.
    std::unique_ptr<Coordinator> coordinator;  ///< On node 0 of several.
  };

  explicit RelayedBuffer(Start start);
  /// Blocks unless has_ended().
  ~RelayedBuffer() override;
  RelayedBuffer(const RelayedBuffer&) = delete;
  RelayedBuffer& operator=(const RelayedBuffer&) = delete;

  /// From when this returns, it touches neither the page nor any operand. It tells the other nodes
  /// in its own time.
  void stop();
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
  /// It ends with no fault, since this node or that one is done with it.
  struct Closed : std::exception {
    explicit Closed(int node) : node(node) {}
    int node;
  };

  void run();
  void link_and_serve();
  void link();
  NodeLink::View await_all(const std::function<bool(const v1::NodeReport&)>& has_come);
  [[nodiscard]] std::string own_stops() const;
  void show_stops(const v1::NodesView& view);
  void serve();
  bool read_posts();
  void report_standing(bool ready);
  void await_late_nodes(Signature call);
  [[nodiscard]] bool is_awaited(const v1::NodesView& view) const;
  void take_room();
  [[nodiscard]] Gate* gate_of(int local) const {
    return reinterpret_cast<Gate*>(lanes()[local].operands.control());
  }
  void open_round(std::span<const RankClaim> claims);
  void close_round();
  void keep_waiting();
  void write_outputs(const std::function<void(int)>& write);
  void outlive(int node);
  void require_sound(const v1::NodesView& view);
  void require_sound() { require_sound(*link_.view()); }
  void pass_on_findings();
  void write_note(const std::string& text);

  [[nodiscard]] const Lanes& lanes() const override { return *in_use_; }
  [[nodiscard]] const Post& post(int local) const override { return posts_.at(local); }
  [[nodiscard]] const Queue& queue(int local) const override { return network_->queue(local); }
  [[nodiscard]] std::uint64_t operation() const override { return operation_; }
  void settle() override;
  std::span<const RankClaim> agree(std::span<const RankClaim> own,
                                   std::int64_t cargo_bytes) override;
  [[nodiscard]] std::span<std::byte> cargo() const override {
    return {network_->own_on_device() + round_.cargo_offset(0),
            static_cast<std::size_t>(site_.most_cargo_bytes())};
  }
  [[nodiscard]] const std::byte* cargo_of(int node) const override {
    return network_->heard_on_device() + round_.cargo_offset(node);
  }
  void cross(const Calls& calls, Traffic traffic) override;
  [[nodiscard]] Completion early_completion(int local) const override;
  void deliver(const std::function<void(int)>& write) override;

  Start start_;
  const Site& site_;
  SharedPage& page_;
  NodeLink link_;

  // The thread's own.
  std::unique_ptr<Network> network_;
  Round round_;
  std::shared_ptr<const Lanes> in_use_;
  std::shared_ptr<void> room_;  // In the QueueBudget.
  std::vector<Post> posts_;
  std::uint64_t operation_ = 1;
  std::int64_t cargo_bytes_ = 0;  // Of every node's next round: what the last operation needed.
  bool crossed_ = false;
  bool is_late_ = false;                            // Some node was not ready in the last round.
  std::optional<Clock::time_point> waiting_since_;  // In a round that another node may be late for.

  /// Held for every write to the page or to an operand. It guards these and Start::lanes.
  std::recursive_mutex mutex_;
  bool stopped_ = false;
  std::optional<Error> last_fault_;
  std::optional<int> closed_by_;

  std::atomic<bool> linked_ = false;
  std::atomic<bool> ended_ = false;
  std::atomic<std::int64_t> sent_bytes_ = 0;
  std::jthread thread_;
};

}  // namespace commd::daemon
