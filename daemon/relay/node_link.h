#pragma once

#include <functional>
#include <mutex>
#include <thread>

#include "daemon/relay/node_reports.h"
#include "daemon/relay/site.h"
#include "proto/ipc/wakeup.h"

namespace commd::daemon {

/// One node's connection to its buffer's Coordinator, with a thread that waits for no GPU. A buffer
/// on one node needs neither, and sees its own reports. Thread-safe.
class NodeLink {
 public:
  using View = std::shared_ptr<const v1::NodesView>;

  NodeLink(const Site& site, const std::string& terms);

  void report(const std::function<void(v1::NodeReport&)>& change);
  /// It has a failure if the coordinator is lost.
  [[nodiscard]] View view() const;
  /// Says that this node has ended, and gives the others a moment to, before it hangs up. Until
  /// then they may need bytes that NCCL has only queued.
  void leave();

 private:
  void run(const std::stop_token& stop);

  const Site& site_;
  Wakeup wakeup_;
  mutable std::mutex mutex_;
  v1::NodeReport own_;
  View view_;
  std::jthread thread_;
};

}  // namespace commd::daemon
