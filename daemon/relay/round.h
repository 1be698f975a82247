// What the daemons tell each other over NCCL for each operation, and what follows from it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "daemon/relay/trip.h"

namespace commd::daemon {

class Round {
 public:
  explicit Round(const Site& site);

  /// Of the last that this node has begun.
  [[nodiscard]] std::uint64_t number() const { return number_; }
  [[nodiscard]] std::int64_t node_bytes(std::int64_t cargo_bytes) const;
  /// In what all nodes have said.
  [[nodiscard]] std::int64_t cargo_offset(int node) const { return node * bytes_ + head_bytes_; }
  /// Puts a head before the cargo in `words`, and returns the size of both. A node that is not
  /// ready has no `claims`. Every node must have as much cargo.
  std::int64_t say(std::byte* words, std::span<const RankClaim> claims, std::int64_t cargo_bytes);
  /// False if a node's words are not whole, or not of this round. A kernel that is aborted may pass
  /// on anything. Throws if a node has said what none could.
  [[nodiscard]] bool hear(std::span<const std::byte> all);

  /// Whether every node was.
  [[nodiscard]] bool is_ready() const { return is_ready_; }
  [[nodiscard]] const std::vector<RankClaim>& claims() const { return claims_; }
  /// For a round that is ready. Throws kMismatch unless all ranks have made the same call.
  void compare_calls(std::uint64_t operation) const;

 private:
  [[nodiscard]] std::uint64_t seal_of(const std::byte* words) const;

  const Site& site_;
  std::size_t claim_bytes_;
  std::int64_t head_bytes_;
  std::uint64_t number_ = 0;
  std::int64_t bytes_ = 0;  // Of each node: a seal, whether it is ready, the claims and any cargo.
  bool is_ready_ = false;
  std::vector<RankClaim> claims_;
};

/// For a node whose ranks wait in `call`. Throws if a rank that is missing will never come, and
/// otherwise says which are.
std::string describe_missing(const Site& site, const v1::NodesView& view, Signature call,
                             std::uint64_t operation);

}  // namespace commd::daemon
