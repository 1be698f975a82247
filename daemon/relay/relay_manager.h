#pragma once

#include <deque>
#include <map>

#include "daemon/config/config.h"
#include "daemon/executor/executor.h"
#include "daemon/relay/ports.h"
#include "daemon/relay/relayed_buffer.h"

namespace commd::daemon {

/// What a daemon's relayed buffers have in common: NCCL and join tokens. Its
/// caller makes one call at a time, except that load() may overlap any once nccl() has returned.
class RelayManager {
 public:
  RelayManager(Platform& platform, const Config& config, Executor& executor);

  /// Tells this daemon from any other.
  [[nodiscard]] std::uint64_t daemon_id() const { return daemon_id_; }

  /// Loads it on first use. Throws kUnavailable if the daemon cannot relay.
  const nccl::Library& nccl();

  std::string make_token(uid_t uid, int nodes);
  /// Throws unless `uid` can start a span as `node` with it. One node needs none.
  void check_token(const std::string& text, uid_t uid, const v1::BufferSpec& spec, int node);
  /// Closes the port of a token of `uid` that will not be used. Any other text does nothing.
  void withdraw_token(const std::string& text, uid_t uid);

  /// Null if it is suspended.
  std::shared_ptr<const Lanes> load(const std::shared_ptr<const Storage>& storage,
                                    const v1::Membership& group, GpuShare share);
  /// Needs check_token(). Dropping the result stops the span.
  std::shared_ptr<RelayedBuffer> start(const std::string& name, const v1::Membership& group,
                                       const std::shared_ptr<const Storage>& storage,
                                       std::shared_ptr<const Lanes> lanes, const std::string& token,
                                       Clock::time_point deadline);

  /// Ends old tokens, and frees spans that have ended. Throws if a GPU has failed for good.
  void tick();

 private:
  struct Issued {
    uid_t uid;
    Clock::time_point expires;
    std::unique_ptr<Coordinator> coordinator;
  };

  void prepare(int device);
  void expect_ports();

  Platform& platform_;
  const Config& config_;
  Executor& executor_;
  std::uint64_t daemon_id_;
  std::unique_ptr<nccl::Library> nccl_;
  QueueBudget budget_;
  std::mutex loading_;  // Guards the next.
  std::map<int, Queue> prepared_;
  std::optional<PortSweep> sweep_;  // While there is a token or a span.
  std::map<std::string, Issued> issued_;
  std::deque<std::string> used_;  // The latest tokens.
  std::vector<std::shared_ptr<RelayedBuffer>> buffers_;
};

}  // namespace commd::daemon
