// What the daemons of a span tell each other in a round, and what follows from it.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "daemon/relay/trip.h"
#include "proto/ipc/shared_page.h"

namespace commd::daemon {

/// How one node stands towards the next operation.
struct Standing {
  enum State : std::uint32_t {  // NOLINT(performance-enum-size): it travels
    kLinking,
    kWaiting,
    kReady,  ///< Its claims count.
    kClosing,
    kFailed,
  };

  State state;
  RankSet posted;
  RankSet departed;
  std::uint32_t unused;
  // For the LaunchOrder.
  std::uint64_t next_turn;
  std::uint64_t newcomer;
  std::uint64_t ballot;  ///< Stands for the change that it is ready for, or 0.
  std::uint32_t rejections[kMaxRanks];
};

class Round {
 public:
  explicit Round(const Site& site);

  [[nodiscard]] std::int64_t node_bytes(std::int64_t cargo_bytes) const;
  /// In what all nodes have said.
  [[nodiscard]] std::int64_t cargo_offset(int node) const {
    return node * std::ssize(own_) + head_bytes_;
  }
  /// `claims` may be empty. Every node must have as much `cargo`. While the nodes link, all give
  /// `stops` in place of claims.
  std::span<const std::byte> say(const Standing& standing, std::span<const RankClaim> claims,
                                 std::span<const std::byte> cargo,
                                 std::span<const StopRecord> stops);
  /// False if a node's words are not whole, or not of this round. A kernel that is aborted may pass
  /// on anything. Throws if a node has said what none could.
  [[nodiscard]] bool hear(std::span<const std::byte> all);

  [[nodiscard]] const std::vector<Standing>& standings() const { return standings_; }
  [[nodiscard]] const std::vector<RankClaim>& claims() const { return claims_; }
  [[nodiscard]] const std::vector<StopRecord>& stops() const { return stops_; }
  /// The first in that state.
  [[nodiscard]] std::optional<int> find(Standing::State state) const;
  [[nodiscard]] bool is_ready() const;

  /// For a round that is not ready, where this node's ranks wait in `call`. Throws if a rank that
  /// is missing will never come, and otherwise says which are.
  [[nodiscard]] std::string describe_missing(Signature call, std::uint64_t operation) const;
  /// For one that is. Throws kMismatch unless all ranks have made the same call.
  void compare_calls(std::uint64_t operation) const;

 private:
  [[nodiscard]] std::uint64_t seal_of(std::span<const std::byte> words) const;

  const Site& site_;
  std::size_t claim_bytes_;
  std::int64_t head_bytes_;
  std::uint64_t number_ = 0;
  std::vector<std::byte> own_;  // A Standing, the claims, any cargo, and a seal.
  std::vector<Standing> standings_;
  std::vector<RankClaim> claims_;
  std::vector<StopRecord> stops_;
};

}  // namespace commd::daemon
