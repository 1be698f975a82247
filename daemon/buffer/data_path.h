#pragma once

#include "daemon/buffer/services.h"

namespace commd::daemon {

/// The daemon's part in running one group's operations. This base class has none, which is the
/// path of inline launch. The others launch on this node's streams, or relay over NCCL.
class DataPath {
 public:
  /// A storage that is mapped, with its kernels loaded, but not yet in use.
  struct Loaded {
    std::shared_ptr<const Storage> storage{};
    std::shared_ptr<ServedBuffer> served{};
    std::shared_ptr<const Lanes> lanes{};
  };
  using Commit = std::function<bool()>;

  /// For a group with this membership.
  static std::shared_ptr<DataPath> make(Services& services, const Key& key,
                                        const v1::Membership& membership);
  virtual ~DataPath() = default;

  /// `next` is the membership that it will serve. Nothing is loaded unless operations `can_run`.
  virtual Loaded load(Lock& /*lock*/, const std::shared_ptr<const Storage>& /*storage*/,
                      const v1::Membership& /*next*/, GpuShare /*share*/, bool /*can_run*/) {
    return {};
  }
  /// For a group that has just formed, or returned. Other nodes have until `deadline` to join.
  virtual void start(const Loaded& /*loaded*/, const v1::Membership& /*membership*/,
                     const std::string& /*join_token*/, Clock::time_point /*deadline*/) {}
  /// Stops for good. It fails nothing, so that the next daemon can go on.
  virtual void stop() {}

  /// Waits until all nodes have come here with the same `topic`.
  virtual void agree(Lock& /*lock*/, const std::string& /*topic*/, Clock::time_point /*deadline*/) {
  }
  /// Calls `commit` between two operations. If that returns true, the next runs on `loaded`.
  virtual bool hand_over(Loaded& /*loaded*/, bool /*resets*/, const Commit& commit) {
    return commit();
  }
  /// After the hand-over of a reset. Takes what start() does.
  virtual void restart(const Loaded& /*loaded*/, const v1::Membership& /*membership*/,
                       const std::string& /*join_token*/, Clock::time_point /*deadline*/) {}

  /// False from when a restarted daemon adopts the group until start() or restart().
  [[nodiscard]] virtual bool is_started() const { return true; }
  /// False while it is still connecting to other nodes. If that fails, so does the buffer.
  [[nodiscard]] virtual bool is_linked() const { return true; }
  /// Why multicast is not in use. Empty if it is.
  [[nodiscard]] virtual std::string multicast_obstacle() const { return "it needs daemon launch"; }
  /// The operations that needed no launch. Empty unless the daemon launches on this node.
  [[nodiscard]] virtual std::optional<std::uint64_t> lingered() const { return std::nullopt; }
  virtual void describe(v1::Buffer& /*buffer*/) const {}
};

}  // namespace commd::daemon
