#pragma once

#include <functional>
#include <span>

#include "daemon/relay/lanes.h"
#include "daemon/relay/queue.h"

namespace commd::daemon {

/// What a rank's call tells the other nodes.
struct RankClaim {
  Signature signature;
  std::uint32_t widths;  ///< The tokens of a part of a call, or a dispatch's Offer::planes.
  std::int32_t first;    ///< With `tokens`, the rank's own.
  std::int32_t tokens;
  std::int32_t max_tokens;
  std::uint32_t stamp;  ///< Of the handle that it was given.
  std::uint32_t new_stamp;
  std::uint32_t rejections;  ///< Trip::agree() fills this in.

  struct Counts {
    std::int32_t own_tokens;
    std::int32_t parts;
  };
  Counts counts[kMaxIslands];  ///< As in relay::Tally. Only those of the islands travel.
};

/// One relayed operation, as this node takes it. Any step throws if the buffer has failed.
class Trip {
 public:
  using Calls = std::function<void(int local, const nccl::Communicator& rail)>;

  /// Of this node, in bytes.
  struct Traffic {
    std::int64_t sent = 0;
    std::int64_t received = 0;
  };

  virtual ~Trip() = default;

  [[nodiscard]] virtual const Lanes& lanes() const = 0;
  [[nodiscard]] virtual const Post& post(int local) const = 0;
  [[nodiscard]] virtual const Queue& queue(int local) const = 0;
  [[nodiscard]] virtual std::uint64_t operation() const = 0;

  /// Waits for the queues. A worker that has given up may have overwritten what they read, so this
  /// must come before any of that crosses.
  virtual void settle() = 0;
  /// Room for bytes that ride along in agree(), as the first rank's device has it.
  [[nodiscard]] virtual std::span<std::byte> cargo() const = 0;
  /// Likewise, what a node has sent.
  [[nodiscard]] virtual const std::byte* cargo_of(int node) const = 0;
  /// Waits until all nodes have made the same call. Returns every rank's
  /// claim, none of whose numbers is negative. All nodes must judge them alike.
  virtual std::span<const RankClaim> agree(std::span<const RankClaim> own,
                                           std::int64_t cargo_bytes) = 0;
  virtual void cross(const Calls& calls, Traffic traffic) = 0;
  /// For a rank's last kernel in deliver(), by which its worker may go on a little sooner.
  [[nodiscard]] virtual Completion early_completion(int local) const = 0;
  /// Runs `write(local)` for each rank, and completes the operation. Only this may write operands.
  virtual void deliver(const std::function<void(int)>& write) = 0;
};

// These throw kInvalidArgument for a post that is not valid.
void relay_all_reduce(Trip& trip);
void relay_moe(Trip& trip);

}  // namespace commd::daemon
